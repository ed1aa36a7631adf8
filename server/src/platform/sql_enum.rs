//! Rust enums as Postgres enums. A value's label is its name on the wire.
//!
//! A query binds such an enum as `Sql(value) as _`, and reads the enum as `column as "column: Sql<Type>"`.

use paddock_protocol::api::{from_wire_name, wire_name};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{
    Decode, Encode, Postgres, Type,
    encode::IsNull,
    error::BoxDynError,
    postgres::{PgArgumentBuffer, PgTypeInfo, PgValueRef},
};

pub trait SqlEnum: Serialize + DeserializeOwned {
    const SQL_TYPE: &str;
}

/// The enums that cross a wire belong to a crate that knows no database, so the traits are on this wrapper.
#[derive(Clone, Copy, Debug)]
pub struct Sql<T>(pub T);

impl<T: SqlEnum> Type<Postgres> for Sql<T> {
    fn type_info() -> PgTypeInfo {
        PgTypeInfo::with_name(T::SQL_TYPE)
    }
}

impl<T: SqlEnum> Encode<'_, Postgres> for Sql<T> {
    fn encode_by_ref(
        &self,
        buffer: &mut PgArgumentBuffer,
    ) -> std::result::Result<IsNull, BoxDynError> {
        Encode::<Postgres>::encode(wire_name(&self.0), buffer)
    }
}

impl<T: SqlEnum> Decode<'_, Postgres> for Sql<T> {
    fn decode(value: PgValueRef<'_>) -> std::result::Result<Self, BoxDynError> {
        Ok(Self(from_wire_name(value.as_str()?)?))
    }
}
