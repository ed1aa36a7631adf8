//! A request's options.

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::egress::http::json::{self, Member};

const MAX_WORD_BYTES: usize = 200;

pub struct Fields<'a> {
    pub members: Vec<Member<'a>>,
    /// Google takes each key in snake case too.
    takes_snake_case: bool,
}

impl<'a> Fields<'a> {
    pub fn read(body: &'a [u8], takes_snake_case: bool) -> Result<Self, String> {
        let members =
            json::members_of_text(str::from_utf8(body).map_err(|error| error.to_string())?);
        Ok(Self { members: members.map_err(|error| error.to_string())?, takes_snake_case })
    }

    /// The value at a path such as `thinking/budget_tokens`. Another spelling of a key is an error,
    /// since the provider might ignore a limit that the proxy relies on.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, String> {
        let read = |value: &RawValue| serde_json::from_str(value.get()).ok();
        let value = self.descend(&self.members, path)?;
        value
            .map(|value| read(value).ok_or_else(|| format!("{path} has the wrong type")))
            .transpose()
    }

    fn descend(&self, members: &[Member<'a>], path: &str) -> Result<Option<&'a RawValue>, String> {
        let (key, rest) = path.split_once('/').unwrap_or((path, ""));
        let name = json::normalised(key);
        let Some(member) = members.iter().find(|member| member.name == name) else {
            return Ok(None);
        };
        let written = json::short_string(member.written, MAX_WORD_BYTES).unwrap_or_default();
        if written != key && !(self.takes_snake_case && written == snake_case(key)) {
            return Err(format!("{key} is spelled in another way"));
        }
        match json::find(members, &name) {
            // Some servers take a switch where others take an object of options.
            Some(switch) if !rest.is_empty() && !switch.get().starts_with(['{', '[']) => Ok(None),
            Some(object) if !rest.is_empty() => {
                let members = json::members(object).map_err(|_| format!("{key} is no object"))?;
                self.descend(&members, rest)
            }
            value => Ok(value),
        }
    }

    /// Whether the request has the option, in any spelling.
    pub fn has(&self, name: &str) -> bool {
        json::find(&self.members, name).is_some()
    }

    /// An option's value as text in lower case, or nothing. Bedrock wraps such a value in an object.
    pub fn word(&self, name: &str) -> String {
        let Some(value) = json::find(&self.members, name) else { return String::new() };
        let value = match json::members(value).as_deref() {
            Ok([only]) => only.value,
            _ => value,
        };
        value
            .get()
            .trim_matches('"')
            .chars()
            .take(MAX_WORD_BYTES)
            .collect::<String>()
            .to_lowercase()
    }
}

fn snake_case(key: &str) -> String {
    let words = key.chars().flat_map(|letter| [letter.is_uppercase().then_some('_'), Some(letter)]);
    words.flatten().collect::<String>().to_lowercase()
}
