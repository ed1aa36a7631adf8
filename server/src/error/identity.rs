//! Errors about access, users, teams and keys.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AccessError {
    #[error("there have been too many attempts to sign in. Wait a minute")]
    TooManyAttempts,
    #[error("the provider did not sign you in: {said}")]
    ProviderRefused { said: String },
    #[error("the access token is not one for this sandbox")]
    WrongSandboxToken,
    #[error("this key has expired or been removed")]
    SshKeyGone,
    #[error("there is no bearer token. Run `paddock login`")]
    NoToken,
    #[error("this browser is not signed in. Run `paddock dashboard`")]
    SignedOut,
    #[error(
        "the dashboard is not served under this name. Use the address from `paddock dashboard`, \
             or have an admin set `public_url`"
    )]
    ForeignHost,
    #[error("a browser's sign-in works only from Paddock's own pages")]
    ForeignPage,
    #[error("{0}")]
    Forbidden(String),
    #[error("the token is unknown, expired or revoked. Run `paddock login` with a new one")]
    BadToken,
    #[error("a short-lived token cannot grant access. Use an API key")]
    NeedsApiKey,
    #[error("that is not yours")]
    NotOwn,
    #[error("a browser cannot sign in another. Run `paddock dashboard`")]
    BrowserCannotInvite,
    #[error("that link has been used, or is too old. `paddock dashboard` makes another")]
    LinkUsed,
    #[error("one of your roles has just been changed. Ask again")]
    RoleChanged,
    #[error("the user has been removed")]
    UserRemoved,
    #[error("your user is suspended. An admin can run `paddock user resume`")]
    UserSuspended,
    #[error(
        "the server was restored from a backup, and older credentials wait for an admin to run `paddock adopt --keys` with the key that the restore printed"
    )]
    AwaitsAdoption,
    #[error("signing in failed: {cause}")]
    SignInFailed { cause: String },
    #[error("this server has no OIDC provider")]
    NoProvider,
    #[error("this sign-in was not begun in this browser, or took too long. Try again")]
    SignInExpired,
    #[error("your user has been removed, or belongs to another account. Ask an admin")]
    AccountMismatch,
    #[error("the provider gave no verified address for you")]
    EmailUnverified,
    #[error(
        "there is no user for {email}. An admin can run `paddock user create NAME --email {email}`"
    )]
    EmailUnknown { email: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UserError {
    #[error("there is no user {name}. An admin can run `paddock user create`")]
    NotFound { name: String },
    #[error("another user has that address")]
    EmailTaken,
    #[error("there is already a user {name}. Choose another name")]
    NameTaken { name: String },
    #[error("their access is gone, but {why}")]
    StillStopping { why: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TeamError {
    #[error("there is no team {name}, or you are not in it")]
    NotVisible { name: String },
    #[error("you are in no team. Ask an admin to add you to one")]
    NoMembership,
    #[error("there is no team {name}. `paddock team ls` lists yours")]
    NotFound { name: String },
    #[error("there is already a team {name}. Choose another name")]
    NameTaken { name: String },
    #[error("{name} still has {left}. Remove those first")]
    NotEmpty { name: String, left: String },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum KeyError {
    #[error("that has been approved already")]
    AlreadyApproved,
    #[error("there is no such token. `paddock token ls` lists yours")]
    TokenNotFound,
    #[error("this key identifies another user. Make a new one with ssh-keygen")]
    SshKeyTaken,
    #[error("there is no such key. `paddock key ls` lists yours")]
    SshKeyNotFound,
}
