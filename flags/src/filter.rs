//! The flags that narrow a list of sessions or runs.

use std::time::Duration;

use clap::Args;
use paddock_protocol::{Name, api::ListFilter};

use crate::values::{parse_duration, parse_pair, whole_seconds};

#[derive(Args)]
pub struct Filter {
    /// Only this team's
    #[arg(long)]
    team: Option<Name>,
    /// Only this user's
    #[arg(long, value_name = "USER")]
    owner: Option<Name>,
    /// Only those with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_pair)]
    label: Vec<(String, String)>,
    /// Only those in this state, such as paused. For a run, an outcome such as failed counts too
    #[arg(long, value_delimiter = ',')]
    state: Vec<String>,
    /// Only those that were created more than this long ago, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
}

#[derive(Args)]
pub struct ListSessions {
    /// Include deleted sessions
    #[arg(long, short)]
    pub all: bool,
    #[command(flatten)]
    pub filter: Filter,
}

impl Filter {
    pub fn request(self) -> ListFilter {
        ListFilter {
            team: self.team,
            owner: self.owner,
            labels: self.label,
            states: self.state,
            older_than_seconds: self.older_than.map(whole_seconds),
        }
    }
}
