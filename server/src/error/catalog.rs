//! Errors about what sessions are made from and placed on: hosts, quotas, policies, secrets and templates.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HostError {
    #[error("the enrolment token is unknown, used or expired. Run `paddock host token`")]
    BadEnrolmentToken,
    #[error("this host has not enrolled, or has been revoked")]
    NotEnrolled,
    #[error(
        "there is or was a host {name}. Set another `name` in host.toml, and after a revocation remove identity.json"
    )]
    NameTaken { name: String },
    #[error("there is no host {name}. `paddock host ls` lists them")]
    NotFound { name: String },
    #[error("this server speaks {versions}. Upgrade whichever of it and the host is older")]
    LinkVersion { versions: String },
    #[error("{0}")]
    Away(String),
    #[error("the transfer broke off: {cause}")]
    TransferBroke { cause: String },
    #[error("{name} is online, and has sessions. Run `paddock host drain {name}`, or power it off")]
    InUse { name: String },
    #[error(
        "fencing {name} would lose what only that host has:\n  {losses}\n`paddock host fence {name} --force` gives all of that up"
    )]
    WouldLoseData { name: String, losses: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum QuotaError {
    #[error(
        "the team's quota for {what} is {limit}, which has no room for {asked} more. Pause or remove a session of your own, or ask an admin"
    )]
    Exceeded { what: String, limit: String, asked: String },
    #[error(
        "the team has spent its monthly cap of {cap}. See `paddock spend`, or ask an admin to raise the cap"
    )]
    CapSpent { cap: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PolicyError {
    #[error("there is no policy {name}. `paddock policy ls` lists yours")]
    NotFound { name: String },
    #[error("{name} has no version {version}. `paddock policy ls {name}` lists its versions")]
    VersionNotFound { name: String, version: String },
    #[error("the session {session} follows {name}. Delete that first")]
    Followed { session: String, name: String },
    #[error("{name} is the team's ceiling. Run `paddock policy ceiling --none` first")]
    IsCeiling { name: String },
    #[error(
        "the preset {preset} has not been learned yet. An admin runs `paddock preset learn {preset}`"
    )]
    PresetNotLearned { preset: String },
    #[error("its policy does not set reverse_forwarding")]
    NoReverseForwarding,
    #[error("{what} was not added to {name}. `paddock show {name}` lists what was")]
    NotAdded { what: String, name: String },
    #[error("deny = {rule} cannot be removed here. {remedy}")]
    CannotLift { rule: String, remedy: String },
    #[error("the host {name} cannot enforce {widening} until an admin upgrades it")]
    HostOutdated { name: String, widening: String },
    #[error("{0}")]
    NoEffect(String),
    #[error(
        "allowing {rule} would change nothing, as only what its [[http]] and [[git]] rules \
                 match can reach it. Add `--method` and `--path`, or use `--fetch`"
    )]
    Restricted { rule: String },
    #[error("the team's ceiling policy does not allow {asked}, as {cause}. Ask a team owner")]
    AboveCeiling { asked: String, cause: String },
    #[error("allowing {asked} would change nothing, as {denial}")]
    Denied { asked: String, denial: String },
    #[error("a session has the preset {preset}. Change its policy first")]
    PresetInUse { preset: String },
    #[error("the team's policy does not allow {rule}, and an SDK can only narrow it")]
    CannotWiden { rule: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SecretError {
    #[error(
        "no key in the server's secrets.keys opens the values of `--env`. Ask an \
            admin to put the missing key back"
    )]
    VariablesUnreadable,
    #[error("there is no secret {name}. Run `paddock secret set {name}`")]
    NotFound { name: String },
    #[error("only {who} may grant the secret {name}")]
    NotGrantable { name: String, who: String },
    #[error("{0}")]
    Personal(String),
    #[error("the secret {name} could not be renewed: {cause}")]
    RenewalFailed { name: String, cause: String },
    #[error("{0}")]
    CannotReseal(String),
    #[error(
        "there are several servers. First add the same new line, from `openssl rand -hex 32`, to secrets.keys on each"
    )]
    KeyNotShared,
    #[error("the secret cannot be opened. Set it again")]
    Unreadable,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TemplateError {
    #[error("{0}")]
    BuildFailed(String),
    #[error("{0}")]
    BadImage(String),
    #[error("{name} is being built. `paddock template logs {name}` follows that")]
    BeingBuilt { name: String },
    #[error("there is no template {name}. `paddock template ls` lists yours")]
    NotFound { name: String },
    #[error("no build of {name} has succeeded yet. See `paddock template logs {name}`")]
    NotBuilt { name: String },
    #[error("the template was deleted")]
    Deleted,
    #[error("the template has just been replaced or deleted. Try again")]
    JustReplaced,
    #[error(
        "{name} is a name for an agent's template or a project's environment, which only Paddock builds. Choose another name"
    )]
    Reserved { name: String },
    #[error("there is no such build. It may have been replaced by a newer one")]
    BuildNotFound,
}

impl TemplateError {
    pub fn build_failed(reason: impl Into<String>) -> super::Error {
        Self::BuildFailed(reason.into()).into()
    }

    pub fn bad_image(reason: impl Into<String>) -> super::Error {
        Self::BadImage(reason.into()).into()
    }
}
