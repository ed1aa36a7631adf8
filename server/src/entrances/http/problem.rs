//! Errors as HTTP responses, and axum's rejections as errors.

use axum::{
    Extension, Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};

use crate::error::{Error, RequestError};

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = self.status();
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        let problem = Json(self.problem());
        // The E2B entrance finds the error in the extension, and gives the answer another shape.
        let mut response = (status, content_type, Extension(self), problem).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

fn from_rejection(status: StatusCode, text: &str) -> Error {
    // Axum's own words come first, and add nothing to the cause.
    let cause = text.split_once(": ").map_or(text, |(_, cause)| cause);
    match status {
        StatusCode::UNPROCESSABLE_ENTITY => Error::invalid(cause),
        StatusCode::INTERNAL_SERVER_ERROR => Error::internal(text),
        _ => RequestError::Malformed(cause.to_owned()).into(),
    }
}

impl From<JsonRejection> for Error {
    fn from(rejection: JsonRejection) -> Self {
        from_rejection(rejection.status(), &rejection.body_text())
    }
}

impl From<QueryRejection> for Error {
    fn from(rejection: QueryRejection) -> Self {
        from_rejection(rejection.status(), &rejection.body_text())
    }
}

impl From<PathRejection> for Error {
    fn from(rejection: PathRejection) -> Self {
        from_rejection(rejection.status(), &rejection.body_text())
    }
}
