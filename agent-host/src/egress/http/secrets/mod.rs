//! Credentials in requests and responses.
//!
//! | Module | Does |
//! |---|---|
//! | [`credentials`], [`sigv4`] | Put a secret's value in place of its placeholder |
//! | [`foreign`], [`issued`] | Find the credentials that a guest brought, and excuse those that the destination issued |
//! | [`response`], [`scrub`], [`redactor`],  [`range`] | Keep a secret's value out of the response |

pub mod credentials;
mod foreign;
pub mod issued;
mod range;
pub mod redactor;
pub mod response;
pub mod scrub;
mod sigv4;
