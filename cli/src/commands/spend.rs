//! `spend` and `budget`.

use anyhow::Result;
use chrono::{DateTime, Utc};
use clap::Args;
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_flags::values::{parse_dollars, parse_since, parse_variant};
use paddock_protocol::{
    Name,
    api::{MonthlyCap, Session, SetBudget, Spend, SpendBy, wire_name},
};
use paddock_text::money;
use reqwest::Method;
use serde::Serialize;

use super::completion;

#[derive(Args, Serialize)]
pub struct ShowSpend {
    /// Count the calls since this time, such as 18:00, 7d or 2026-03-01 [default: 30d]
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<DateTime<Utc>>,
    /// What each row stands for: user, model or run. A session that is no run's has a row of its own
    #[arg(long, value_name = "WHAT", default_value = "user", value_parser = parse_variant::<SpendBy>)]
    by: SpendBy,
    /// Count only this team [default: all that you can see]
    #[arg(long)]
    team: Option<Name>,
}

impl ShowSpend {
    pub async fn run(self, format: Format) -> Result<()> {
        let client = Client::logged_in()?;
        let spend: Spend =
            client.fetch(client.request(Method::GET, &["spend"]).query(&self)).await?;
        format.show(&spend, print)
    }
}

fn print(spend: &Spend) {
    output::line(&format!("Since {}: {}", output::local_time(spend.since), money(spend.total_usd)));
    for MonthlyCap { team, cap_usd, spent_usd, reserved_usd } in &spend.caps {
        let [cap, spent, reserved] = [*cap_usd, *spent_usd, *reserved_usd].map(money);
        output::line(&format!(
            "{team} has spent {spent} of its monthly cap of {cap}, and its sessions hold {reserved} more"
        ));
    }
    if spend.items.is_empty() {
        return;
    }
    let headings =
        [&wire_name(&spend.by).to_uppercase(), "TEAM", "COST", "CALLS"].map(String::from);
    let rows = spend.items.iter().map(|item| {
        let calls = match item.unpriced_calls {
            0 => item.calls.to_string(),
            unpriced => format!("{}, {unpriced} of them without a price", item.calls),
        };
        [item.name.clone(), item.team.clone(), money(item.cost_usd), calls]
    });
    output::line("");
    output::table([headings].into_iter().chain(rows));
}

#[derive(Args)]
pub struct ChangeBudget {
    /// The session's name
    #[arg(add = completion::sessions())]
    name: String,
    /// The new total, which includes what the session and its forks have spent
    #[arg(value_name = "USD", value_parser = parse_dollars)]
    budget: f64,
}

impl ChangeBudget {
    pub async fn run(self, format: Format) -> Result<()> {
        let request = SetBudget { budget_usd: self.budget };
        let session: Session =
            Client::logged_in()?.put(&["sessions", &self.name, "budget"], &request).await?;
        format.show(&session, |session| {
            output::note(&format!("{} may spend {} in all.", session.name, money(self.budget)))
        })
    }
}
