//! Git's protocol over HTTP: listing branches, and passing a pack to or from the forge.

use std::{collections::BTreeMap, path::Path};

use futures_util::{StreamExt, stream};
use paddock_protocol::run::saved::EMPTY_BASE;
use reqwest::{Body, Method, RequestBuilder, header};
use tempfile::TempPath;
use tokio::io::AsyncReadExt;

use super::{
    client::Client,
    permission::refused,
    pkt_line::{self, FLUSH},
};
use crate::{
    error::Result,
    platform::{
        app::App,
        objects::{Content, read_file},
    },
    workflows::runs::steps::save::{MAX_BUNDLE_BYTES, commit_id, manifest},
};

pub const NO_COMMIT: &str = "0000000000000000000000000000000000000000";
/// A pack of [`EMPTY_BASE`] and its empty tree, in hex, as `git pack-objects` writes it.
const EMPTY_BASE_PACK: &str = include_str!("empty_base.hex");
/// The forge acknowledges the commits that it shares before it sends a pack.
const MAX_PREAMBLE_BYTES: u64 = 4096;
/// What git says of a pack that builds on objects which it lacks.
const SIGNS_OF_MISSING_BASE: [&str; 3] =
    ["missing necessary objects", "did not receive expected object", "unresolved delta"];

#[derive(Clone, Copy)]
pub enum Service {
    Fetch,
    Push,
}

/// A repository, with its branches as they were when it was listed.
pub struct Remote<'a> {
    client: &'a Client,
    /// Ends in `.git`, unless the forge has redirected elsewhere.
    url: String,
    user: &'static str,
    pub branches: BTreeMap<String, String>,
    has_side_band: bool,
}

/// The end of a file, from `start`.
pub struct Pack {
    file: TempPath,
    start: u64,
}

impl Pack {
    pub async fn of_bundle(file: TempPath) -> Result<Self> {
        Ok(Self { start: manifest::read_header(&file).await?.length, file })
    }

    pub async fn content(&self) -> Result<Content> {
        read_file(&self.file, self.start, u64::MAX).await
    }
}

impl<'a> Remote<'a> {
    /// A forge lists branches for a push only to a token that may push.
    pub async fn list(
        client: &'a Client,
        repo: &str,
        user: &'static str,
        service: Service,
    ) -> Result<Self> {
        let url = format!("{}.git", repo.strip_suffix(".git").unwrap_or(repo));
        let mut remote =
            Self { client, url, user, branches: BTreeMap::new(), has_side_band: false };
        let (action, path) = match service {
            Service::Fetch => ("fetch", "info/refs?service=git-upload-pack"),
            Service::Push => ("push", "info/refs?service=git-receive-pack"),
        };
        let mut answer = client.send(action, remote.request(Method::GET, path)).await?;
        answer.url.set_query(None);
        let url = answer.url.as_str().strip_suffix("/info/refs");
        let url = url.filter(|_| pkt_line::split_first(&answer.body).is_some());
        remote.url =
            url.ok_or_else(|| refused(format!("{repo} does not answer as git does")))?.into();
        for line in pkt_line::lines(&answer.body).map(String::from_utf8_lossy) {
            let line = line.trim_end();
            if let Some(why) = line.strip_prefix("ERR ") {
                return Err(refused(format!("cannot {action}: {}", client.quote(why))));
            }
            let (entry, capabilities) = line.split_once('\0').unwrap_or((line, ""));
            remote.has_side_band |= capabilities.split(' ').any(|it| it == "side-band-64k");
            if let Some((id, branch)) = entry.split_once(" refs/heads/") {
                remote.branches.insert(branch.to_owned(), commit_id(id)?);
            }
        }
        Ok(remote)
    }

    /// A request with the token, for a path under the repository's address.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.http.request(method, format!("{}/{path}", self.url));
        request.basic_auth(self.user, Some(self.client.token.value.expose()))
    }

    fn post(&self, service: &str) -> RequestBuilder {
        self.request(Method::POST, service)
            .header(header::CONTENT_TYPE, format!("application/x-{service}-request"))
            .header(header::ACCEPT, format!("application/x-{service}-result"))
    }

    /// The forge refuses the push if the branch has moved since it was listed.
    pub async fn push(&self, branch: &str, commit: &str, pack: &Pack) -> Result<()> {
        let length = pack.file.metadata()?.len() - pack.start;
        self.send_pack(branch, commit, pack.content().await?, length).await
    }

    /// Gives an empty repository the commit that its runs start from.
    pub async fn push_empty_base(&self, branch: &str) -> Result<()> {
        let pack = hex::decode(EMPTY_BASE_PACK.replace('\n', "")).unwrap_or_default();
        let length = pack.len() as u64;
        self.send_pack(branch, EMPTY_BASE, stream::iter([Ok(pack.into())]).boxed(), length).await
    }

    async fn send_pack(&self, branch: &str, new: &str, pack: Content, length: u64) -> Result<()> {
        let old = self.branches.get(branch).map_or(NO_COMMIT, String::as_str);
        let side_band = if self.has_side_band { " side-band-64k" } else { "" };
        let command = format!("{old} {new} refs/heads/{branch}\0report-status{side_band}\n");
        let start = pkt_line::encode(&command) + FLUSH;
        let length = start.len() as u64 + length;
        let body = Body::wrap_stream(stream::iter([Ok(start.into())]).chain(pack));
        let request = self.post("git-receive-pack").body(body);
        let answer = self.client.upload("push", request, length).await?;
        read_report(&answer.body, self.has_side_band, branch).map_err(|why| {
            refused(format!("the forge refused to push {branch}: {}", self.client.quote(&why)))
        })
    }

    /// Fetches what `commit` adds to the commits in `known`.
    pub async fn fetch(&self, app: &App, commit: &str, known: &[&str]) -> Result<Pack> {
        let mut body = pkt_line::encode(&format!("want {commit} ofs-delta\n")) + FLUSH;
        body.extend(known.iter().map(|id| pkt_line::encode(&format!("have {id}\n"))));
        body += &pkt_line::encode("done\n");
        let response =
            self.client.download("fetch", self.post("git-upload-pack").body(body)).await?;
        let mut length = 0;
        let content = response.bytes_stream().map(|chunk| {
            let chunk = chunk.map_err(|error| self.client.unreachable(&error))?;
            length += chunk.len();
            match length <= MAX_BUNDLE_BYTES {
                true => Ok(chunk),
                false => {
                    Err(refused(format!("the commits are over {} MiB", MAX_BUNDLE_BYTES >> 20)))
                }
            }
        });
        let file = app.objects.draft(content).await?;
        Ok(Pack { start: find_pack(&file).await?, file })
    }
}

async fn find_pack(answer: &Path) -> Result<u64> {
    let mut preamble = Vec::new();
    let file = tokio::fs::File::open(answer).await?;
    file.take(MAX_PREAMBLE_BYTES).read_to_end(&mut preamble).await?;
    let mut rest = &preamble[..];
    while let Some((_, after)) = pkt_line::split_first(rest) {
        rest = after;
    }
    match rest.starts_with(b"PACK") {
        true => Ok((preamble.len() - rest.len()) as u64),
        false => Err(refused("the forge sent no commits")),
    }
}

/// Reads the answer to a push. An error has the reason, and whatever the forge's hooks have printed.
fn read_report(answer: &[u8], has_side_band: bool, branch: &str) -> Result<(), String> {
    let mut report = if has_side_band { Vec::new() } else { answer.to_vec() };
    let mut messages = Vec::new();
    for line in pkt_line::lines(answer).filter(|_| has_side_band) {
        match line.split_first() {
            Some((1, data)) => report.extend(data),
            Some((_, text)) => messages.extend(text),
            None => {}
        }
    }
    let mut reason = "the answer broke off".to_owned();
    for line in pkt_line::lines(&report).map(String::from_utf8_lossy) {
        let line = line.trim_end();
        if line == format!("ok refs/heads/{branch}") {
            return Ok(());
        } else if let Some(why) = line.strip_prefix(&format!("ng refs/heads/{branch} ")) {
            reason = why.to_owned();
        }
    }
    let messages = String::from_utf8_lossy(&messages);
    let mentions = |words| reason.contains(words) || messages.contains(words);
    Err(if SIGNS_OF_MISSING_BASE.into_iter().any(mentions) {
        "it lacks the commit that the run started from. Push your own commits, and try again. A run that was sent uncommitted changes starts from a commit that only you have: `paddock pull` such a run, and push its branch yourself".to_owned()
    } else if mentions("but expected") || mentions("reference already exists") {
        "someone else has just pushed to that branch. Try again".to_owned()
    } else if messages.trim().is_empty() {
        reason
    } else {
        format!("{reason}. {messages}")
    })
}

#[cfg(test)]
mod tests {
    use super::{pkt_line::encode, *};

    fn report(status: &str, message: &str) -> Result<(), String> {
        let report = encode("unpack ok\n") + &encode(status) + FLUSH;
        let (first, second) = report.split_at(20);
        let bands = [format!("\x01{first}"), format!("\x02{message}"), format!("\x01{second}")];
        read_report(bands.map(|band| encode(&band)).concat().as_bytes(), true, "x")
    }

    #[test]
    fn only_the_forges_report_says_that_a_push_worked() {
        assert_eq!(report("ok refs/heads/x\n", "hello"), Ok(()));
        assert_eq!(read_report(encode("ok refs/heads/x\n").as_bytes(), false, "x"), Ok(()));
        assert_eq!(
            report("ng refs/heads/x hook declined\n", "ok refs/heads/x").unwrap_err(),
            "hook declined. ok refs/heads/x"
        );
        let missing = report("ng refs/heads/x missing necessary objects\n", "fatal: bad object");
        assert!(missing.unwrap_err().starts_with("it lacks the commit"));
        for broken in ["", "ffff", "<html>", "0003"] {
            assert_eq!(
                read_report(broken.as_bytes(), true, "x").unwrap_err(),
                "the answer broke off"
            );
        }
    }
}
