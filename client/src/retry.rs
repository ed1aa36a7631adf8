//! Which failures are worth waiting out, and how commands wait.
//!
//! Only commands that follow something retry, such as `wait` and `logs --follow`. They wait for as
//! long as it takes, since what they follow goes on while the server restarts.

use std::time::Duration;

use anyhow::{Error, Result};
use backon::{ConstantBuilder, Retryable};
use paddock_protocol::api::ProblemCode;

use crate::{error::ApiError, output};

const BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_secs(1)).without_max_times();

/// Whether the same request may succeed later, once the server or its database is back.
pub fn is_transient(error: &Error) -> bool {
    match error.downcast_ref() {
        Some(ApiError::Problem(problem)) => problem.code == ProblemCode::DatabaseUnavailable,
        Some(
            ApiError::Unreachable { .. }
            | ApiError::UnexpectedStatus { .. }
            | ApiError::Interrupted { .. },
        ) => true,
        Some(ApiError::Malformed { .. }) | None => false,
    }
}

/// Repeats `attempt` while it fails transiently, and tells `report` of each such failure.
async fn while_transient<T, F: Future<Output = Result<T>>>(
    attempt: impl FnMut() -> F,
    mut report: impl FnMut(&Error),
) -> Result<T> {
    attempt.retry(BACKOFF).when(is_transient).notify(|error, _| report(error)).await
}

/// Repeats a request to the server, and tells the user once that the server is away.
pub async fn while_server_is_away<T, F: Future<Output = Result<T>>>(
    attempt: impl FnMut() -> F,
) -> Result<T> {
    let mut notice = Some("paddock: the server is away. Waiting for it");
    while_transient(attempt, |_| notice.take().into_iter().for_each(output::note)).await
}

#[cfg(test)]
mod tests {
    use paddock_protocol::api::Problem;
    use reqwest::StatusCode;

    use super::*;
    use crate::error::problem_code;

    fn problem(code: ProblemCode) -> Error {
        let detail = "the database is away".to_owned();
        ApiError::Problem(Problem { title: String::new(), status: 503, code, detail }).into()
    }

    #[test]
    fn only_an_absent_server_or_database_is_transient() {
        let url = || "https://paddock.test".parse().unwrap();
        let from_proxy = ApiError::UnexpectedStatus { url: url(), status: StatusCode::BAD_GATEWAY };
        let source = serde_json::from_str::<u8>("{}").unwrap_err();
        assert!(is_transient(&from_proxy.into()));
        assert!(is_transient(&problem(ProblemCode::DatabaseUnavailable).context("while waiting")));
        assert!(!is_transient(&problem(ProblemCode::HostOffline)));
        assert!(!is_transient(&ApiError::Malformed { url: url(), source }.into()));
        assert!(!is_transient(&anyhow::anyhow!("cannot reach the server")));
    }

    #[tokio::test]
    async fn retrying_ends_at_the_first_failure_that_is_not_transient() {
        let mut codes = [ProblemCode::DatabaseUnavailable, ProblemCode::NotFound].into_iter();
        let mut reports = 0;
        let attempt = || std::future::ready(Err::<(), _>(problem(codes.next().unwrap())));
        let error = while_transient(attempt, |_| reports += 1).await.unwrap_err();
        assert_eq!((problem_code(&error), reports), (Some(ProblemCode::NotFound), 1));
    }
}
