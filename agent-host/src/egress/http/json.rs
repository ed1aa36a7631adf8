//! JSON, one level at a time. No tree is built, since the guest would choose its size.

use std::fmt;

use serde::de::{Deserializer as _, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, value::RawValue};

const MAX_MEMBERS: usize = 4096;
const MAX_ITEMS: usize = 128 * 1024;
const MAX_KEY_BYTES: usize = 1024;

pub struct Member<'a> {
    /// The key as it is written, with its quotes.
    pub written: &'a RawValue,
    /// The key in lower case and without `_`, since providers take more than one spelling.
    pub name: String,
    pub value: &'a RawValue,
}

/// A name that comes twice is an error, as the provider might read the other value.
pub fn members(object: &RawValue) -> Result<Vec<Member<'_>>, serde_json::Error> {
    members_of_text(object.get())
}

/// Like [`members`], for text that is not yet known to be JSON.
pub fn members_of_text(text: &str) -> Result<Vec<Member<'_>>, serde_json::Error> {
    let mut deserializer = Deserializer::from_str(text);
    let members = deserializer.deserialize_map(Members)?;
    deserializer.end()?;
    let mut names: Vec<&str> = members.iter().map(|member| member.name.as_str()).collect();
    names.sort_unstable();
    match names.windows(2).any(|pair| pair[0] == pair[1]) {
        true => Err(Error::custom("an object has the same key twice")),
        false => Ok(members),
    }
}

pub fn items(array: &RawValue) -> Result<Vec<&RawValue>, serde_json::Error> {
    Deserializer::from_str(array.get()).deserialize_seq(Items)
}

pub fn find<'a>(members: &[Member<'a>], name: &str) -> Option<&'a RawValue> {
    let member = members.iter().find(|member| member.name == name);
    member.map(|member| member.value).filter(|value| value.get() != "null")
}

/// `None` for any other value, and for a longer string.
pub fn short_string(value: &RawValue, limit: usize) -> Option<String> {
    (value.get().len() <= limit).then(|| serde_json::from_str(value.get()).ok())?
}

pub fn normalised(name: &str) -> String {
    name.chars().filter(|letter| *letter != '_').flat_map(char::to_lowercase).collect()
}

/// Returns `object` with `value` at `path`, or with nothing there. Makes any objects on the way.
pub fn set(object: &str, path: &str, value: Option<&str>) -> Result<String, serde_json::Error> {
    let (key, rest) = path.split_once('/').unwrap_or((path, ""));
    let name = normalised(key);
    let members = members(serde_json::from_str(object)?)?;
    let value = match rest {
        "" => value.map(str::to_owned),
        _ => Some(set(find(&members, &name).map_or("{}", RawValue::get), rest, value)?),
    };
    let old = members.iter().find(|member| member.name == name);
    let key = old.map_or_else(|| format!("\"{key}\""), |member| member.written.to_string());
    let others = members.iter().filter(|member| member.name != name);
    let mut written: Vec<String> =
        others.map(|member| format!("{}:{}", member.written, member.value)).collect();
    written.extend(value.map(|value| format!("{key}:{value}")));
    Ok(format!("{{{}}}", written.join(",")))
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<Member<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((written, value)) = map.next_entry()? {
            let name = short_string(written, MAX_KEY_BYTES).filter(|_| members.len() < MAX_MEMBERS);
            let name = name
                .ok_or_else(|| Error::custom("an object has too many keys, or too long a key"))?;
            members.push(Member { written, name: normalised(&name), value });
        }
        Ok(members)
    }
}

struct Items;

impl<'de> Visitor<'de> for Items {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element()? {
            if items.len() == MAX_ITEMS {
                return Err(Error::custom(format!("an array has more than {MAX_ITEMS} items")));
            }
            items.push(item);
        }
        Ok(items)
    }
}
