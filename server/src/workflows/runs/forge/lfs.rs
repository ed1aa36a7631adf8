//! Uploading the contents of a result's LFS files, by Git LFS's batch API.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{
    Body, Method, Request, RequestBuilder,
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{
    client::{Client, upload_limit},
    git::Remote,
    permission::{Token, refused},
};
use crate::{
    error::{Error, Result},
    platform::{
        app::App,
        clock,
        objects::read_file,
        outbound::{Guard, root_cause},
    },
    workflows::runs::{
        run::StoredRun,
        steps::save::lfs::{self, Object},
    },
};

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
/// The most that GitHub takes.
const BATCH_SIZE: usize = 100;
const TRANSFERS_AT_ONCE: usize = 4;

#[derive(Deserialize)]
struct Batch {
    objects: Vec<Instruction>,
}

/// What to do with one object. With no actions, the forge has the object already.
#[derive(Deserialize)]
struct Instruction {
    oid: String,
    authenticated: Option<bool>,
    actions: Option<Actions>,
    error: Option<Refusal>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    header: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Refusal {
    message: Option<String>,
}

/// Makes the requests that the forge's answers ask for.
struct Transfers<'a> {
    token: &'a Token,
    guard: Guard,
    http: reqwest::Client,
    /// A batch request, which has the forge's address and the token.
    batch: Request,
}

/// Gives the forge the contents that it lacks, so that a push leaves no pointer without its file.
pub async fn upload(
    app: &App,
    run: &StoredRun,
    client: &Client,
    remote: &Remote<'_>,
    branch: &str,
) -> Result<()> {
    if let Some(path) = run.progress.save.as_ref().and_then(lfs::first_unsaved) {
        return Err(refused(format!(
            "nothing was pushed, because the contents of the LFS file {} could not be saved. `paddock cp {}:/workspace/repo .` copies the checkout, to push from there",
            client.quote(path),
            run.name
        )));
    }
    let (archive, objects) = lfs::of_result(app, run).await?;
    if objects.is_empty() {
        return Ok(());
    }
    let batch = || as_lfs_call(remote.request(Method::POST, "info/lfs/objects/batch"));
    let guard = Guard::for_team(app, run.team).await?;
    let transfers = Transfers {
        token: &client.token,
        guard,
        http: client.http.clone(),
        batch: batch().build().map_err(Error::internal)?,
    };
    for objects in objects.chunks(BATCH_SIZE) {
        let body = json!({
            "operation": "upload",
            "transfers": ["basic"],
            "ref": {"name": format!("refs/heads/{branch}")},
            "objects": Vec::from_iter(objects.iter().map(describe)),
        });
        let answer = client.send("upload LFS files", batch().body(body.to_string())).await?;
        let answer: Batch = serde_json::from_slice(&answer.body)
            .map_err(|_| refused("the forge does not answer as a Git LFS server does"))?;
        if let Some(Refusal { message }) = answer.objects.iter().find_map(|it| it.error.as_ref()) {
            let why = client.quote(message.as_deref().unwrap_or("it gave no reason"));
            return Err(refused(format!(
                "nothing was pushed, because the forge refused an LFS file: {why}"
            )));
        }
        // Some servers leave out an object that they have.
        let work = objects.iter().filter_map(|object| {
            let instruction = answer.objects.iter().find(|it| it.oid == object.oid)?;
            Some(transfers.carry_out(instruction, object, &archive))
        });
        let work = stream::iter(Vec::from_iter(work));
        work.buffer_unordered(TRANSFERS_AT_ONCE).try_collect::<()>().await?;
    }
    Ok(())
}

fn describe(object: &Object) -> serde_json::Value {
    json!({"oid": object.oid, "size": object.size})
}

fn as_lfs_call(request: RequestBuilder) -> RequestBuilder {
    request.header(header::ACCEPT, MEDIA_TYPE).header(header::CONTENT_TYPE, MEDIA_TYPE)
}

impl Transfers<'_> {
    async fn carry_out(
        &self,
        instruction: &Instruction,
        object: &Object,
        archive: &Path,
    ) -> Result<()> {
        let Some(Actions { upload: Some(upload), verify }) = &instruction.actions else {
            return Ok(());
        };
        let needs_token = instruction.authenticated != Some(true);
        let (url, headers) = self.target(upload, needs_token)?;
        let contents = read_file(archive, object.offset, object.size).await?;
        let put = self.http.put(url).body(Body::wrap_stream(contents));
        let put = put.header(header::CONTENT_TYPE, "application/octet-stream");
        self.send(put.header(header::CONTENT_LENGTH, object.size).headers(headers), object.size)
            .await?;
        let Some(verify) = verify else { return Ok(()) };
        let (url, headers) = self.target(verify, needs_token)?;
        let post = as_lfs_call(self.http.post(url)).body(describe(object).to_string());
        self.send(post.headers(headers), 0).await
    }

    /// An action's address and headers. The token goes only to the forge itself, whatever the forge says.
    fn target(&self, action: &Action, needs_token: bool) -> Result<(Url, HeaderMap)> {
        let malformed = || refused("the forge's link for an LFS file is malformed");
        let url = Url::parse(&action.href).map_err(|_| malformed())?;
        let host = url.host_str().unwrap_or_default();
        if url.scheme() != "https" {
            return Err(refused(format!("the forge takes LFS files at {host} without HTTPS")));
        }
        self.guard.check_url(&url).map_err(refused)?;
        let mut headers = HeaderMap::new();
        for (name, value) in action.header.iter().flatten() {
            let name = HeaderName::try_from(name).map_err(|_| malformed())?;
            headers.insert(name, HeaderValue::try_from(value).map_err(|_| malformed())?);
        }
        // The body has a known length.
        headers.remove(header::TRANSFER_ENCODING);
        headers.remove(header::CONTENT_LENGTH);
        let mut texts = action.header.iter().flat_map(BTreeMap::values).chain([&action.href]);
        if url.origin() == self.batch.url().origin() {
            let login = self.batch.headers().get(header::AUTHORIZATION).filter(|_| needs_token);
            if let Some(login) = login {
                headers.entry(header::AUTHORIZATION).or_insert_with(|| login.clone());
            }
        } else if texts.any(|text| holds(text, self.token.value.expose())) {
            return Err(refused(format!(
                "the forge wants its token sent to {host} for LFS files. If that is the forge's own name, start the run with that name in `--repo`"
            )));
        }
        Ok((url, headers))
    }

    async fn send(&self, request: RequestBuilder, length: u64) -> Result<()> {
        let request = request.build().map_err(Error::internal)?;
        let host = request.url().host_str().unwrap_or_default().to_owned();
        let limit = upload_limit(length);
        let why = match clock::timeout(limit, self.http.execute(request)).await {
            Some(Ok(response)) if response.status().is_success() => return Ok(()),
            Some(Ok(response)) => format!("the answer was {}", response.status()),
            Some(Err(error)) => root_cause(&error.without_url()),
            None => format!("it took more than {} s", limit.as_secs()),
        };
        Err(refused(format!("nothing was pushed, because {host} did not take an LFS file: {why}")))
    }
}

/// Whether the text has the token, as it is or in a Basic login.
fn holds(text: &str, token: &str) -> bool {
    let decoded = text.split(' ').filter_map(|word| BASE64_STANDARD.decode(word).ok());
    let mut logins = decoded.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    text.contains(token) || logins.any(|login| login.contains(token))
}

#[cfg(test)]
mod tests {
    use paddock_protocol::secret::SecretValue;

    use super::*;

    /// What a transfer would send as `Authorization`. Nothing is dialled.
    fn login_for(href: &str, header: Option<&str>) -> Result<Option<HeaderValue>, String> {
        let guard = Guard::new(&[]);
        let http = guard.client().build().unwrap();
        let token = Token { secret: "gitea".to_owned(), value: SecretValue::new("hunter2".into()) };
        let batch = http.post("https://forge.test/batch").bearer_auth("hunter2").build().unwrap();
        let transfers = Transfers { token: &token, guard, http, batch };
        let header = header.map(|value| [("Authorization".to_owned(), value.to_owned())].into());
        let target = transfers.target(&Action { href: href.to_owned(), header }, true);
        target.map(|(_, mut headers)| headers.remove("authorization")).map_err(|it| it.to_string())
    }

    #[test]
    fn the_token_goes_only_to_the_forge_and_no_link_passes_the_guard() {
        assert_eq!(login_for("https://forge.test/a", None).unwrap().unwrap(), "Bearer hunter2");
        assert_eq!(login_for("https://forge.test/a", Some("Own 1")).unwrap().unwrap(), "Own 1");
        assert_eq!(login_for("https://forge.test:8443/a", None), Ok(None));
        let basic = format!("Basic {}", BASE64_STANDARD.encode("git:hunter2"));
        for (href, header, words) in [
            ("https://store.test/a", Some(basic.as_str()), "wants its token sent to store.test"),
            ("https://store.test/a?token=hunter2", None, "wants its token sent to store.test"),
            ("http://forge.test/a", None, "without HTTPS"),
            ("https://127.0.0.1/a", None, "private or local"),
        ] {
            let error = login_for(href, header).unwrap_err();
            assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
        }
    }
}
