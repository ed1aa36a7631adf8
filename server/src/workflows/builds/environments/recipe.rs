//! What an environment is made from, and the names that follow from that.

use paddock_protocol::{
    Name, Resources, UserId,
    api::{CreateSession, PolicyChoice, check_environment},
    policy::Rule,
    template::Definition,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    catalog::secrets::model_keys,
    error::{Error, Result},
    sessions::draft::Draft,
};

pub const PREFIX: &str = "env-";
/// Enough digits that nobody can find other inputs whose template has the same name.
const KEY_DIGITS: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Recipe {
    /// Has the session's size, and those of its grants that a definition can hold.
    pub definition: Definition,
    pub(super) policy: PolicyChoice,
    pub(super) deny: Vec<Rule>,
    /// The owner of a private session, whose environment the team's other members do not see.
    pub(super) private_to: Option<UserId>,
    pub(super) size: Resources,
    pub(super) agent: Option<Agent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Agent {
    pub profile: Name,
    pub package: String,
}

impl Recipe {
    /// `session` has the secrets that a person granted, and `draft` is made from `session`. The build gets no
    /// model's key, which is `agent_secret` or a provider's.
    pub fn new(
        mut definition: Definition,
        session: &CreateSession,
        draft: &Draft,
        agent: Option<Agent>,
        agent_secret: Option<&Name>,
    ) -> Result<Self> {
        check_environment(&definition, session).map_err(Error::invalid)?;
        let access = &draft.settings.access;
        let is_for_build =
            |name: &&Name| Some(*name) != agent_secret && !model_keys::is_built_in(name.as_str());
        definition.secrets = sorted(session.secrets.iter().filter(is_for_build));
        definition.presets = sorted(&session.presets);
        definition.allow = sorted(&session.allow);
        definition.passthrough = sorted(&session.passthrough);
        definition.cpus = Some(draft.size.cpus);
        definition.memory = Some(draft.size.memory);
        definition.disk = Some(draft.size.disk);
        let named = access.named.as_deref().map(str::parse).transpose().map_err(Error::internal)?;
        Ok(Self {
            definition,
            policy: named
                .map_or_else(|| PolicyChoice::Inline(access.inline.clone()), PolicyChoice::Named),
            deny: sorted(&session.deny),
            private_to: draft.settings.private.then_some(draft.owner),
            size: draft.size,
            agent,
        })
    }

    /// The definition without what [`Self::new`] has taken from the session.
    pub fn as_asked(&self) -> Definition {
        Definition {
            cpus: None,
            memory: None,
            disk: None,
            secrets: Vec::new(),
            presets: Vec::new(),
            allow: Vec::new(),
            passthrough: Vec::new(),
            ..self.definition.clone()
        }
    }

    /// The start of the name of every environment that differs from this one only in what it was allowed on top
    /// of its policy.
    pub(super) fn family(&self) -> Result<String> {
        let content = Definition {
            cpus: None,
            memory: None,
            presets: Vec::new(),
            allow: Vec::new(),
            passthrough: Vec::new(),
            ..self.definition.clone()
        };
        Ok(format!("{PREFIX}{}-", key(&(content, &self.policy, &self.deny, self.private_to))?))
    }

    pub(super) fn name(&self) -> Result<Name> {
        let Definition { presets, allow, passthrough, .. } = &self.definition;
        let name = self.family()? + &key(&(presets, allow, passthrough))?;
        name.parse().map_err(Error::internal)
    }

    /// Whether this recipe allows all that another of its family was allowed.
    pub(super) fn covers(&self, other: &Definition) -> bool {
        let own = &self.definition;
        other.presets.iter().all(|it| own.presets.contains(it))
            && other.allow.iter().all(|it| own.allow.contains(it))
            && other.passthrough.iter().all(|it| own.passthrough.contains(it))
    }
}

impl Agent {
    /// The name of the template that has this agent on top of `base`.
    pub(super) fn name_on(&self, base: &impl Serialize) -> Result<Name> {
        let key = key(&(&self.package, base))?;
        format!("{PREFIX}{:.40}-{key}", self.profile.as_str()).parse().map_err(Error::internal)
    }
}

pub fn is_reserved(name: &Name) -> bool {
    let parts = name.as_str().strip_prefix(PREFIX).and_then(|rest| rest.rsplit_once('-'));
    parts.is_some_and(|(_, key)| {
        key.len() == KEY_DIGITS && key.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

fn key(inputs: &impl Serialize) -> Result<String> {
    let digest = hex::encode(Sha256::digest(serde_json::to_string(inputs)?));
    Ok(format!("{digest:.KEY_DIGITS$}"))
}

fn sorted<'a, T: Clone + ToString + 'a>(items: impl IntoIterator<Item = &'a T>) -> Vec<T> {
    let mut items = Vec::from_iter(items.into_iter().cloned());
    items.sort_by_cached_key(T::to_string);
    items.dedup_by_key(|item| item.to_string());
    items
}
