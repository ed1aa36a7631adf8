//! `continue --from-review`: what a pull request's reviewers and its CI have said.
//!
//! A comment in a thread is handed over for as long as the thread is unresolved. Any other comment cannot be
//! resolved, and so is handed over once.

use std::collections::{BTreeSet, HashSet};

use paddock_protocol::api::User;
use paddock_text::abridged;
use serde_json::{Value, json};

use super::{
    api::Api,
    ci,
    kind::{Author, Kind, PullState, items, text},
    open::connect,
    permission::{self, refused},
    writers::{Right, Writers},
};
use crate::{
    error::{Result, RunError},
    platform::app::App,
    workflows::runs::run::StoredRun,
};

const MAX_COMMENT_BYTES: usize = 16 * 1024;
const MAX_PROMPT_BYTES: usize = 128 * 1024;
const MAX_REVIEWS: usize = 200;
const MAX_THREAD_PAGES: usize = 20;
const GITHUB_THREADS: &str = "query($id: ID!, $after: String) { node(id: $id) { ... on PullRequest {
    reviewThreads(first: 100, after: $after) { pageInfo { hasNextPage endCursor } nodes { isResolved path line originalLine
        comments(first: 100) { nodes { body state author { __typename login } } } } } } } }";

pub struct Review {
    pub prompt: String,
    pub ci_report: Option<String>,
    /// The ids of the comments that are not to be handed over again.
    pub comments: Vec<String>,
    /// For the run's log.
    pub summary: String,
}

struct Comment {
    author: Author,
    /// The file and line.
    place: Option<String>,
    body: String,
    /// `None` in a thread that can be resolved.
    id: Option<String>,
}

pub async fn read_review(app: &App, user: &User, run: &StoredRun) -> Result<Review> {
    let name = &run.name;
    let nothing = |why: String| Err(RunError::NotContinuable(why).into());
    let Some(address) = &run.progress.pull_request else {
        return nothing(format!("{name} has no pull request. Open one with `paddock pr {name}`"));
    };
    let (client, repo) = connect(app, user, run, None).await?;
    let api = Api::discover(&client, repo).await?;
    permission::record_read(app, user, run.team, "review.read", address, &client.token).await?;
    let pull = api.find_by_address(address).await?;
    let Some((number, pull)) =
        pull.filter(|it| it.state == PullState::Open).and_then(|it| Some((it.number?, it)))
    else {
        return nothing(format!(
            "{address} is no longer open. Use `paddock continue {name} --prompt TEXT`"
        ));
    };
    let mut all = match api.kind() {
        Kind::GitHub => {
            [discussion(&api, number).await?, github_threads(&api, &pull.node_id).await?]
        }
        Kind::Gitea => [discussion(&api, number).await?, gitea_threads(&api, number).await?],
        Kind::GitLab => [gitlab_notes(&api, number).await?, Vec::new()],
    }
    .into_iter()
    .flatten()
    .collect::<Vec<_>>();
    let handed_over = &run.progress.publication.handed_over;
    all.retain(|it| {
        !it.body.trim().is_empty() && it.id.as_ref().is_none_or(|id| !handed_over.contains(id))
    });
    let (comments, left_out) = keep_writers(&api, all).await?;
    let failures = ci::failures(&api, &pull.head).await?;
    if comments.is_empty() && failures.is_empty() {
        return nothing(format!(
            "{address} has no new or unresolved comment, and no failed CI check{left_out}"
        ));
    }
    let (prompt, given) = prompt(&comments);
    Ok(Review {
        prompt,
        ci_report: ci::report(&failures),
        summary: format!(
            "from {address}: {given} of {} comments, and {} failed CI checks{left_out}",
            comments.len(),
            failures.len()
        ),
        comments: comments.into_iter().take(given).filter_map(|comment| comment.id).collect(),
    })
}

/// Also returns a sentence on whose comments were left out, if any were.
async fn keep_writers(api: &Api<'_>, all: Vec<Comment>) -> Result<(Vec<Comment>, String)> {
    let mut writers = Writers::new(api);
    let mut kept = Vec::new();
    let mut others = BTreeSet::new();
    for comment in all {
        let name = api.client.quote(&comment.author.name);
        match writers.right_of(&comment.author).await? {
            Right::Writes => kept.push(comment),
            Right::DoesNotWrite => _ = others.insert(name),
            Right::Unknown => {
                return Err(refused(format!(
                    "the forge does not tell the secret {} whether {name} can write to the repository. Make the token's user an admin of the repository",
                    api.client.token.secret
                )));
            }
        }
    }
    let left_out = match others.is_empty() {
        true => String::new(),
        false => format!(
            ". Comments by people who cannot write to the repository are left out: {}",
            abridged(others)
        ),
    };
    Ok((kept, left_out))
}

/// Also returns how many of the comments fit.
fn prompt(comments: &[Comment]) -> (String, usize) {
    let mut prompt = match comments.is_empty() {
        true => "CI checks have failed on your pull request. Find the cause, and fix it.",
        false => "Your pull request has been reviewed. Address each of these comments.",
    }
    .to_owned();
    for (index, Comment { author, place, body, .. }) in comments.iter().enumerate() {
        if prompt.len() > MAX_PROMPT_BYTES {
            return (prompt, index);
        }
        let place = place.as_ref().map(|place| format!(", on {place}")).unwrap_or_default();
        let body = &body[..body.floor_char_boundary(MAX_COMMENT_BYTES)];
        prompt += &format!("\n\nFrom {}{place}:\n{}", author.name, body.trim());
    }
    (prompt, comments.len())
}

fn place(path: &Value, lines: [&Value; 2]) -> Option<String> {
    let path = Some(text(path)).filter(|path| !path.is_empty())?;
    let line = lines.iter().find_map(|line| line.as_u64().filter(|line| *line > 0));
    Some(line.map_or(path.clone(), |line| format!("{path}, line {line}")))
}

/// Only a review that has been sent, and has not been dismissed, speaks for its author.
async fn sent_reviews(api: &Api<'_>, number: u64) -> Result<Vec<Value>> {
    let mut reviews = api.list("reviews", &format!("/pulls/{number}/reviews"), "").await?;
    reviews.retain(|review| review["state"] != "PENDING");
    Ok(reviews)
}

/// On GitHub and Gitea: the comments on the pull request as a whole, and the summaries of its reviews.
async fn discussion(api: &Api<'_>, number: u64) -> Result<Vec<Comment>> {
    let mut reviews = sent_reviews(api, number).await?;
    reviews.retain(|review| review["state"] != "DISMISSED" && review["dismissed"] != true);
    let comments = api.list("comments", &format!("/issues/{number}/comments"), "").await?;
    let all = [("review", reviews), ("comment", comments)].into_iter().flat_map(|(sort, list)| {
        list.into_iter().map(move |item| Comment {
            author: api.kind().author_of(&item),
            place: None,
            body: text(&item["body"]),
            id: Some(format!("{sort} {}", item["id"])),
        })
    });
    Ok(all.collect())
}

async fn github_threads(api: &Api<'_>, pull: &str) -> Result<Vec<Comment>> {
    let mut comments = Vec::new();
    let mut after = Value::Null;
    for _ in 0..MAX_THREAD_PAGES {
        let data = api
            .graphql("read review threads", GITHUB_THREADS, json!({"id": pull, "after": after}))
            .await?;
        let threads = &data["node"]["reviewThreads"];
        for thread in items(&threads["nodes"]).filter(|thread| thread["isResolved"] == false) {
            let sent = items(&thread["comments"]["nodes"]).filter(|it| it["state"] != "PENDING");
            comments.extend(sent.map(|comment| {
                // GraphQL names an app without its `[bot]`, and a person may have that bare name.
                let suffix = if comment["author"]["__typename"] == "User" { "" } else { "[bot]" };
                Comment {
                    author: Author { name: text(&comment["author"]["login"]) + suffix, id: 0 },
                    place: place(&thread["path"], [&thread["line"], &thread["originalLine"]]),
                    body: text(&comment["body"]),
                    id: None,
                }
            }));
        }
        if threads["pageInfo"]["hasNextPage"] != true {
            break;
        }
        after = threads["pageInfo"]["endCursor"].clone();
    }
    Ok(comments)
}

/// Gitea has no threads in its API. A conversation is the comments on one line, and its first has the resolver.
async fn gitea_threads(api: &Api<'_>, number: u64) -> Result<Vec<Comment>> {
    let mut all = Vec::new();
    let reviews = sent_reviews(api, number).await?;
    for review in reviews.iter().rev().filter(|it| it["comments_count"] != 0).take(MAX_REVIEWS) {
        let path = format!(
            "/pulls/{number}/reviews/{}/comments",
            review["id"].as_u64().unwrap_or_default()
        );
        all.extend(items(&api.get("review comments", &path).await?).cloned());
    }
    all.sort_by_key(|comment| comment["id"].as_u64());
    let conversation = |it: &Value| {
        ["pull_request_review_id", "path", "position", "original_position"]
            .map(|key| it[key].to_string())
    };
    let resolved: HashSet<_> =
        all.iter().filter(|it| it["resolver"].is_object()).map(conversation).collect();
    let open = all.iter().filter(|comment| !resolved.contains(&conversation(comment)));
    let comments = open.map(|comment| Comment {
        author: api.kind().author_of(comment),
        place: place(&comment["path"], [&comment["position"], &comment["original_position"]]),
        body: text(&comment["body"]),
        id: None,
    });
    Ok(comments.collect())
}

async fn gitlab_notes(api: &Api<'_>, number: u64) -> Result<Vec<Comment>> {
    let discussions =
        api.list("discussions", &format!("/merge_requests/{number}/discussions"), "").await?;
    let notes = discussions.iter().flat_map(|discussion| items(&discussion["notes"]));
    let open = notes.filter(|note| {
        note["system"] != true && note["resolved"] != true && note["internal"] != true
    });
    let comments = open.map(|note| {
        let position = &note["position"];
        Comment {
            author: api.kind().author_of(note),
            place: place(&position["new_path"], [&position["new_line"], &position["old_line"]]),
            body: text(&note["body"]),
            id: (note["resolvable"] != true).then(|| format!("note {}", note["id"])),
        }
    });
    Ok(comments.collect())
}
