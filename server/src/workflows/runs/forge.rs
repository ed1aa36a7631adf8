//! Opening a pull request on GitHub or GitHub Enterprise.
//!
//! The server pushes the saved work itself, so what is proposed is what was checked, and the session
//! need not exist. A push is a line of text and a pack, and the bundle already holds the pack.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use paddock_protocol::{
    Name,
    api::{OpenPullRequest, RunOutcome, RunState, SessionState, User},
    policy::{Policy, RefChange, RepoRefs, Widening},
    secret::SecretValue,
    text::printable,
};
use paddock_text::{ReportText, RunText};
use reqwest::{Body, Client, Method, RequestBuilder, StatusCode, header};
use serde_json::{Value, json};
use url::Url;
use uuid::Uuid;

use super::{
    locked::Locked,
    reopen::{self, Before},
    report,
    run::{self, StoredRun},
    steps::save::{self, manifest},
};
use crate::{
    catalog::{policies, secrets},
    error::{Error, Result, RunError, SecretError},
    platform::{
        app::App,
        clock,
        objects::read_file,
        outbound::{Guard, root_cause},
    },
};

const NO_COMMIT: &str = "0000000000000000000000000000000000000000";
const RECHECK_LIMIT: Duration = Duration::from_secs(3600);
/// The time limit for one request and its whole answer. A push also has a second for each
/// [`SLOWEST_PUSH_BYTES_PER_SECOND`].
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
const SLOWEST_PUSH_BYTES_PER_SECOND: u64 = 64 << 10;
const MAX_ANSWER_BYTES: usize = 32 << 20;

struct Forge {
    client: Client,
    repo: Url,
    token: SecretValue,
}

impl Forge {
    /// Replaces the branch only if this run pushed what the branch has now.
    async fn push(&self, app: &App, run: &StoredRun) -> Result<String> {
        // A save's bundle never changes, and a new result has a new check.
        let new = run.progress.head_commit().cloned().ok_or_else(|| report::no_result(run))?;
        let bundle = report::result_bundle(app, run).await?;
        let header = manifest::read_header(&bundle).await?;
        let name = format!("refs/heads/{}", run.branch());
        let refs = self.send(self.git(Method::GET, "info/refs?service=git-receive-pack")).await?;
        let id_before = |line: &'_ str| {
            let start = line.split('\0').next()?.strip_suffix(&name)?.strip_suffix(' ')?;
            save::commit_id(start.get(start.len().checked_sub(NO_COMMIT.len())?..)?).ok()
        };
        let old = refs.lines().find_map(id_before).unwrap_or(NO_COMMIT.to_owned());
        let was_pushed_by_guest = sqlx::query_scalar!(
            r#"select exists (select from events where session_id = $1 and kind = 'git' and detail ->> 'ref' = $2
                                and detail ->> 'new' = $3 and detail ->> 'verdict' <> 'denied') as "found!""#,
            run.session()?.0,
            name,
            old,
        );
        if old == new {
            return Ok(new);
        } else if old != NO_COMMIT
            && run.progress.pushed.as_ref() != Some(&old)
            && !was_pushed_by_guest.fetch_one(&app.db).await?
        {
            return Err(refused(format!(
                "{} has commits that this run did not push. Delete it there, or pull and merge",
                run.branch()
            )));
        }
        let command = format!("{old} {new} {name}\0report-status\n");
        let start = format!("{:04x}{command}0000", command.len() + 4);
        let length = start.len() as u64 + bundle.metadata()?.len() - header.length;
        let body = stream::iter([Ok(start.into())])
            .chain(read_file(&bundle, header.length, u64::MAX).await?);
        let push = self
            .git(Method::POST, "git-receive-pack")
            .header(header::CONTENT_TYPE, "application/x-git-receive-pack-request");
        let push = push.header(header::CONTENT_LENGTH, length).body(Body::wrap_stream(body));
        let limit = REQUEST_LIMIT + Duration::from_secs(length / SLOWEST_PUSH_BYTES_PER_SECOND);
        let answer = self.send_within(limit, push).await?;
        match answer.contains(&format!("ok {name}\n")) {
            true => Ok(new),
            false => Err(refused(format!(
                "the push was refused, which happens if the run's base commit is not there: {}",
                self.quote(&answer)
            ))),
        }
    }

    fn git(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, format!("{}/{path}", self.repo))
            .basic_auth("x-access-token", Some(self.token.expose()))
    }

    fn api(&self, method: Method, path: &str) -> RequestBuilder {
        let root = match self.repo.authority() {
            "github.com" => "api.github.com".to_owned(),
            other => format!("{other}/api/v3"),
        };
        let url =
            format!("https://{root}/repos{}{path}", self.repo.path().trim_end_matches(".git"));
        self.client
            .request(method, url)
            .bearer_auth(self.token.expose())
            .header(header::ACCEPT, "application/vnd.github+json")
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value> {
        serde_json::from_str(&self.send(request).await?)
            .map_err(|_| refused(format!("{} does not have GitHub's API", self.repo.authority())))
    }

    async fn send(&self, request: RequestBuilder) -> Result<String> {
        self.send_within(REQUEST_LIMIT, request).await
    }

    /// A forge that drips its answer never trips the client's limit on silence.
    async fn send_within(&self, limit: Duration, request: RequestBuilder) -> Result<String> {
        let late = || {
            refused(format!(
                "{} did not finish its answer within {} s",
                self.repo.authority(),
                limit.as_secs()
            ))
        };
        clock::timeout(limit, self.exchange(request)).await.ok_or_else(late)?
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<String> {
        let unreachable = |error| {
            refused(format!("cannot reach {}: {}", self.repo.authority(), root_cause(&error)))
        };
        let mut response = request.send().await.map_err(unreachable)?;
        let mut bytes = Vec::new();
        while bytes.len() < MAX_ANSWER_BYTES
            && let Some(chunk) = response.chunk().await.map_err(unreachable)?
        {
            bytes.extend(chunk);
        }
        let text = String::from_utf8_lossy(&bytes).into_owned();
        match response.status() {
            StatusCode::OK | StatusCode::CREATED => Ok(text),
            status => Err(refused(format!(
                "{} answered {status}: {}",
                self.repo.authority(),
                self.quote(&text)
            ))),
        }
    }

    fn quote(&self, answer: &str) -> String {
        printable(
            &answer.replace(self.token.expose(), "REDACTED").chars().take(300).collect::<String>(),
        )
    }
}

fn refused(why: impl Into<String>) -> Error {
    RunError::PullRequestFailed(why.into()).into()
}

pub async fn open(app: &App, user: &User, run: &StoredRun, request: OpenPullRequest) -> Result<()> {
    let name = &run.name;
    let branch = run.branch();
    let repo = run.plan.request.repo.as_ref().ok_or_else(|| {
        refused(format!("{name} has no origin. `paddock pull {name}`, and push it yourself"))
    })?;
    let guard = Guard::new(&app.config.permit_ranges);
    let url = Url::parse(repo).map_err(Error::internal)?;
    guard.check_url(&url).map_err(refused)?;
    check_ceiling(app, run, repo).await?;
    let (secret, token) = token(app, run, repo, request.secret).await?;
    let forge =
        Forge { client: guard.client().build().map_err(Error::internal)?, repo: url, token };

    let run = &up_to_date(app, user, run).await?;
    let mut locked = run.lock(&app.db).await?;
    locked
        .record(
            &user.name,
            "run.pull_request",
            format!("{branch} to {repo}, with the secret {secret}"),
        )
        .await?;
    locked.commit().await?;
    let pushed = forge.push(app, run).await?;
    run.update(&app.db, |run| run.progress.pushed = Some(pushed)).await?;

    let report = report::of(app, user, run).await?;
    let base = match &run.plan.request.base {
        Some(base) => base.as_str().into(),
        None => forge.json(forge.api(Method::GET, "")).await?["default_branch"].take(),
    };
    let owner = forge.repo.path().split('/').nth(1).unwrap_or_default();
    let existing = forge
        .json(forge.api(Method::GET, "/pulls").query(&[("head", format!("{owner}:{branch}"))]))
        .await?;
    let pull = match existing[0]["number"].as_u64() {
        Some(number) => forge
            .api(Method::PATCH, &format!("/pulls/{number}"))
            .json(&json!({"body": report.markdown()})),
        None => {
            let first_line = run
                .plan
                .request
                .prompt
                .as_deref()
                .and_then(|prompt| prompt.trim().lines().next())
                .unwrap_or(name);
            let mut title = request.title.unwrap_or_else(|| first_line.chars().take(72).collect());
            if report.run.outcome != Some(RunOutcome::Succeeded) {
                title = format!("[{}] {title}", report.run.status());
            }
            forge.api(Method::POST, "/pulls").json(
                &json!({"title": title, "head": branch, "base": base, "body": report.markdown()}),
            )
        }
    };
    let address = forge.json(pull).await?["html_url"].as_str().map(printable);
    run.update(&app.db, |run| run.progress.pull_request = address).await
}

/// Returns the run once whatever a person has done in its session has been saved and checked.
async fn up_to_date(app: &App, user: &User, run: &StoredRun) -> Result<StoredRun> {
    let name = &run.name;
    let mut locked = Locked::take(&app.db, run.id).await?;
    let session = reopen::session_with_work(&mut locked.tx, &locked.run).await?;
    let woken = session.filter(|it| {
        reopen::has_woken(&locked.run, it) || it.session.state == SessionState::Running
    });
    match (locked.run.state, woken) {
        (RunState::Ended, None) => return Ok(locked.run),
        (RunState::Ended, Some(session)) if !session.session.host_online => {
            return Err(refused(format!(
                "the session of {name} may have work that is not saved, and its host is offline. `paddock pull {name}` gets what was saved"
            )));
        }
        (RunState::Ended, Some(session)) => {
            locked.reopen(&user.name, &session, Before::PullRequest).await?
        }
        _ if locked.run.attempt.reopening.is_some() => {}
        _ => return Err(refused(format!("{name} has not ended. See `paddock wait {name}`"))),
    }
    locked.commit().await?;
    let run = run::wait(app, run.id, RECHECK_LIMIT, |run| run.state == RunState::Ended).await?;
    match (run.state, &run.attempt.save_error) {
        (RunState::Ended, None) => Ok(run),
        (RunState::Ended, Some(why)) => Err(refused(format!(
            "nothing was pushed, because the session of {name} could not be saved: {why}"
        ))),
        _ => Err(refused(format!(
            "nothing was pushed, because {name} is still being checked again. Run `paddock wait {name}`, and try again"
        ))),
    }
}

/// `pr` grants the run's own branch, as `--push` would, and the team's ceiling has the last word.
async fn check_ceiling(app: &App, run: &StoredRun, repo: &str) -> Result<()> {
    let Some(ceiling) = policies::ceiling(&mut *app.db.acquire().await?, run.team).await? else {
        return Ok(());
    };
    let refs = repo.parse().and_then(|repo| RepoRefs::new(repo, &run.branch())).map_err(refused)?;
    let mut policy = Policy::default().under(ceiling);
    policy.grants.git.push(refs.rule(RefChange::Push));
    policy.check_effect(&Widening::Push(refs.clone())).map_err(|denial| {
        let name = &run.name;
        RunError::PushAboveCeiling {
            refs: refs.to_string(),
            denial: denial.to_string(),
            name: name.to_string(),
        }
        .into()
    })
}

/// The name and value of the token for the forge, which can only be a secret that is declared for the
/// repository's destination.
async fn token(
    app: &App,
    run: &StoredRun,
    repo: &str,
    named: Option<Name>,
) -> Result<(String, SecretValue)> {
    let mut fitting = secrets::list(&app.db, run.team).await?;
    fitting.retain(|it| {
        it.goes_to(repo) && named.as_ref().is_none_or(|name| it.secret.name == name.as_str())
    });
    let binding = match (fitting.pop(), fitting.is_empty()) {
        (Some(only), true) => only.bind(Uuid::nil()),
        (Some(_), false) => {
            return Err(refused(
                "several secrets go to that repository. Choose one with `--secret`",
            ));
        }
        (None, _) => {
            return Err(refused(
                "no such secret goes to that repository. Run `paddock secret set github`",
            ));
        }
    };
    let value = secrets::values(app, std::slice::from_ref(&binding)).await?.pop_first();
    Ok((binding.name, value.ok_or_else(|| Error::from(SecretError::Unreadable))?.1))
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    #[tokio::test]
    async fn a_forge_that_drips_its_answer_is_given_up_on() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let repo = format!("http://{}/acme/web", listener.local_addr().unwrap());
        let client = Client::builder().no_proxy().build().unwrap();
        let token = SecretValue::new("token".to_owned());
        let forge = Forge { client, repo: repo.parse().unwrap(), token };
        let drip = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.read_u8().await.unwrap();
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 1000\r\n\r\n").await.unwrap();
            for _ in 0..100 {
                stream.write_all(b".").await.unwrap();
                clock::advance(Duration::from_secs(10));
                tokio::task::yield_now().await;
            }
        };
        let error = tokio::select! {
            answer = forge.send(forge.git(Method::GET, "info/refs")) => answer.unwrap_err(),
            () = drip => panic!("the request has no deadline"),
        };
        assert!(error.to_string().ends_with("did not finish its answer within 60 s"), "{error}");
    }
}
