//! Who is calling ([`caller`]), and what they may do ([`authorization`]).

pub mod api_keys;
pub mod authorization;
pub mod bootstrap;
pub mod caller;
pub mod expiry;
pub mod git;
pub mod key_use;
pub mod members;
pub mod oidc;
pub mod principal;
pub mod restored;
pub mod sign_in;
pub mod ssh_keys;
pub mod streams;
pub mod teams;
pub mod tokens;
pub mod users;
pub mod visibility;
