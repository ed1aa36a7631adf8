//! The names that serde gives an enum's unit variants, which Postgres and people see too.

use serde::{Serialize, de::DeserializeOwned};

/// Empty for a variant that holds data.
pub fn wire_name(variant: &impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

/// The reverse of [`wire_name`].
pub fn from_wire_name<T: DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}
