//! The one error that reaches users, over HTTP and SSH alike.

use axum::{
    Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use paddock_protocol::api::{Problem, ProblemCode, from_wire_name};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    status: StatusCode,
    code: &'static str,
    detail: String,
    /// For admins, where `detail` leaves the cause out.
    cause: Option<Box<str>>,
}

impl Error {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        Self { status, code, detail: detail.into(), cause: None }
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "invalid_request", detail)
    }

    pub fn unauthenticated(detail: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthenticated", detail)
    }

    pub fn forbidden(detail: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", detail)
    }

    pub fn conflict(code: &'static str, detail: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, code, detail)
    }

    pub fn unavailable(code: &'static str, detail: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, detail)
    }

    /// The cause goes to the log, since it may show things that the caller may not see.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        tracing::error!("{cause:#}");
        let detail = "the server failed. Its log has the cause";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", detail).caused_by(cause)
    }

    pub fn caused_by(self, cause: impl std::fmt::Display) -> Self {
        Self { cause: Some(format!("{cause:#}").into()), ..self }
    }

    /// The whole cause, which only admins may see.
    pub fn cause(&self) -> &str {
        self.cause.as_deref().unwrap_or(&self.detail)
    }

    pub fn is_database_away(&self) -> bool {
        self.code == "database_unavailable"
    }

    pub fn is_refusal(&self) -> bool {
        self.status.is_client_error()
    }

    pub fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    /// Says what it is about, ahead of the cause.
    pub fn about(self, subject: &str) -> Self {
        let cause = self.cause.as_ref().map(|cause| format!("{subject}: {cause}").into());
        Self { detail: format!("{subject}: {}", self.detail), cause, ..self }
    }

    /// Adds a sentence that says what has changed all the same.
    pub fn noting(self, note: &str) -> Self {
        Self { detail: format!("{}. {note}", self.detail), ..self }
    }

    pub fn code(&self) -> &'static str {
        self.code
    }

    pub fn is_temporary(&self) -> bool {
        self.status == StatusCode::SERVICE_UNAVAILABLE
    }

    pub fn problem(self) -> Problem {
        let title = self.status.canonical_reason().unwrap_or_default().to_owned();
        Problem {
            title,
            status: self.status.as_u16(),
            code: from_wire_name(self.code).unwrap_or(ProblemCode::Unknown),
            detail: self.detail,
        }
    }
}

/// Turns a unique violation into a conflict that the caller can understand.
pub fn if_taken(code: &'static str, detail: String) -> impl FnOnce(sqlx::Error) -> Error {
    move |error| match error.as_database_error() {
        Some(database) if database.is_unique_violation() => Error::conflict(code, detail),
        _ => error.into(),
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // Class 57 is Postgres shutting down or starting.
        let code = error.as_database_error().and_then(|database| database.code());
        if matches!(error, sqlx::Error::PoolTimedOut | sqlx::Error::Io(_))
            || code.is_some_and(|code| code.starts_with("57"))
        {
            tracing::warn!("{error}");
            // The connection may have been lost just after a commit.
            let detail = "the database is away, and any change that was asked for may or may not have been made. Try again";
            return Self::unavailable("database_unavailable", detail);
        }
        Self::internal(error)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::StorageFull => Self::new(
                StatusCode::INSUFFICIENT_STORAGE,
                "disk_full",
                "the server's disk is full. Ask an admin to make room",
            ),
            _ => Self::internal(error),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(error)
    }
}

macro_rules! from_rejections {
    ($($rejection:ty),*) => {$(
        impl From<$rejection> for Error {
            fn from(rejection: $rejection) -> Self {
                let text = rejection.body_text();
                // Axum's own words come first, and add nothing to the cause.
                let cause = text.split_once(": ").map_or(&text[..], |(_, cause)| cause);
                Self::new(rejection.status(), "invalid_request", cause)
            }
        }
    )*};
}
from_rejections!(JsonRejection, QueryRejection, PathRejection);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        let mut response =
            (self.status, content_type, axum::Extension(self.clone()), Json(self.problem()))
                .into_response();
        if response.status() == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
