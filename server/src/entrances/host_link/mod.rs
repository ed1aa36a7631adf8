//! The entrance for hosts.

pub mod connection;
