//! `approvals`, `approve` and `refuse`.

use anyhow::Result;
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::api::{self, Approval, ApprovalState, wire_name};

use super::completion;

#[derive(Args)]
pub struct Approvals {
    /// Only this session's, or this run's
    #[arg(add = completion::sessions())]
    name: Option<String>,
    /// Also list those that no longer wait
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
pub struct Approve {
    /// The id that `paddock approvals` shows
    id: String,
    /// Also add a rule to the session, so that the session need not ask again
    #[arg(long)]
    always: bool,
}

#[derive(Args)]
pub struct Refuse {
    /// The id that `paddock approvals` shows
    id: String,
    /// What the agent is told, such as what to do instead
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reason: Option<String>,
}

impl Approvals {
    pub async fn run(self, format: Format) -> Result<()> {
        let query = [("session", self.name), ("all", self.all.then(|| "true".to_owned()))];
        let mut approvals: Vec<Approval> = Client::logged_in()?.all(&["approvals"], &query).await?;
        approvals.reverse();
        format.show(&approvals, |approvals| {
            for approval in approvals {
                print(approval);
                output::line("");
            }
                        let is_for_caller = |it: &Approval| it.state == ApprovalState::Pending && it.may_answer;
            output::note(match approvals.iter().any(is_for_caller) {
                true => "Answer with `paddock approve ID [--always]` or `paddock refuse ID [--reason TEXT]`.",
                false => "Nothing waits for your answer.",
            });
        })
    }
}

impl Approve {
    pub async fn run(self, format: Format) -> Result<()> {
        let request = api::Approve { always: self.always };
        let answered =
            Client::logged_in()?.post(&["approvals", self.id.trim(), "approve"], &request).await?;
        format.show(&answered, print)
    }
}

impl Refuse {
    pub async fn run(self, format: Format) -> Result<()> {
        let request = api::Refuse { reason: self.reason };
        let answered =
            Client::logged_in()?.post(&["approvals", self.id.trim(), "refuse"], &request).await?;
        format.show(&answered, print)
    }
}

/// Each row is one line, so that a guest's text cannot pass for a row of its own.
fn print(approval: &Approval) {
    let mut rows = vec![("id", approval.id.to_string())];
    rows.extend(paddock_text::approval::details(approval));
    rows.push(("asked", output::local_time(approval.asked_at)));
    let always = approval.always.join(" and ");
    if approval.state == ApprovalState::Pending {
        rows.push(("waits until", output::local_time(approval.expires_at)));
        rows.push(match approval.may_answer {
            true => ("--always allows", always),
            false => ("waits for", format!("{}, or an owner of the team", approval.owner)),
        });
    } else {
        let by =
            approval.answered_by.as_ref().map(|person| format!(" by {person}")).unwrap_or_default();
        let reason = approval.reason.clone().unwrap_or_default();
        rows.extend([
            ("state", wire_name(&approval.state) + &by),
            ("reason", reason),
            ("now allowed", always),
        ]);
    }
    output::table(
        rows.into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(label, text)| [label.to_owned(), text]),
    );
}
