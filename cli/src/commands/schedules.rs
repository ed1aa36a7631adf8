//! `schedule`.

use anyhow::{Context, Result};
use chrono::{DateTime, Local, Utc};
use clap::{Arg, Args, Subcommand};
use paddock_client::{
    api::Client,
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{Schedule, SetSchedule, StartRun},
    text::shell_word,
};
use paddock_text::{first_sentence, money};

use super::runs::{
    issue,
    start::{self, Options},
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ScheduleCommand {
    /// Add or replace a schedule. It keeps the options as they are now, those of paddock.toml too
    Set(Box<Set>),
    /// List schedules
    Ls {
        /// Only this team's
        #[arg(long)]
        team: Option<Name>,
    },
    /// Show a schedule. --json has all of its options
    Show(Named),
    /// Delete a schedule. Its runs stay
    Rm(Named),
    /// Start a schedule's run now, and return once it works
    Fire {
        #[command(flatten)]
        schedule: Named,
        /// Return as soon as the run is accepted
        #[arg(long, short)]
        detach: bool,
    },
}

#[derive(Args)]
pub struct Named {
    /// The schedule's name
    name: Name,
    /// The team, if you are in several
    #[arg(long)]
    team: Option<Name>,
}

#[derive(Args)]
#[command(mut_args(describe_name))]
pub struct Set {
    /// The minute, hour, day, month and day of the week, such as '0 22 * * 1-5'
    #[arg(long, value_name = "LINE")]
    cron: String,
    /// The time zone of --cron and --until, such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    #[command(flatten)]
    options: Options,
}

/// The name among `run`'s options is the schedule's here.
fn describe_name(argument: Arg) -> Arg {
    match argument.get_id().as_str() {
        "name" => argument
            .required(true)
            .help("The schedule's name. Its runs are NAME-1, NAME-2 and so on"),
        _ => argument,
    }
}

impl ScheduleCommand {
    pub async fn run(self, format: Format) -> Result<u8> {
        let client = |team| Client::logged_in().map(|client| client.in_team(team));
        match self {
            Self::Set(set) => format.show(&set.send().await?, print)?,
            Self::Ls { team } => list(&client(team)?.all(&["schedules"], &()).await?, format)?,
            Self::Show(Named { name, team }) => {
                format.show(&client(team)?.get(&["schedules", name.as_str()]).await?, print)?
            }
            Self::Rm(Named { name, team }) => {
                client(team)?.delete(&["schedules", name.as_str()]).await?
            }
            Self::Fire { schedule: Named { name, team }, detach } => {
                let path = ["schedules", name.as_str(), "fire"];
                let run = client(team)?.post(&path, &serde_json::json!({})).await?;
                return start::follow(&Client::logged_in()?, run, detach, format).await;
            }
        }
        Ok(0)
    }
}

impl Set {
    async fn send(self) -> Result<Schedule> {
        let time_zone = match self.tz {
            Some(zone) => zone,
            None => own_time_zone().context("cannot tell this machine's time zone. Give `--tz`")?,
        };
        let (mut draft, prompt_file) = self.options.draft()?;
        draft.use_origin("a schedule")?;
        let client = draft.upload(prompt_file).await?;
        let mut run = draft.request;
        let name = run.session.name.take().context("give the schedule a name")?;
        // `--until` has been read as this machine's next such time, which gives the time of day back.
        let until = run.limits.until.take().map(|until| until.with_timezone(&Local).time());
        let put = async |run: &StartRun| {
            let request = SetSchedule {
                cron: self.cron.clone(),
                time_zone: Some(time_zone.clone()),
                until,
                run: run.clone(),
            };
            client.put(&["schedules", name.as_str()], &request).await
        };
        issue::ask_if_refused(&client, &mut run, put).await
    }
}

/// `TZ` wins over the system's zone, as it does for this machine's clock.
fn own_time_zone() -> Option<String> {
    let variable = std::env::var("TZ").ok().map(|zone| zone.trim_start_matches(':').to_owned());
    variable
        .filter(|zone| !zone.is_empty() && !zone.starts_with('/'))
        .or_else(|| iana_time_zone::get_timezone().ok())
}

fn next_turn(schedule: &Schedule) -> String {
    let with_offset =
        |time: DateTime<Utc>| time.with_timezone(&Local).format("%F %R %:z").to_string();
    schedule.next_at.map_or("stopped".to_owned(), with_offset)
}

fn list(schedules: &[Schedule], format: Format) -> Result<()> {
    if schedules.is_empty() && !format.json {
        output::note("There are no schedules. Add one with `paddock schedule set`.");
        return Ok(());
    }
    format.list(
        schedules,
        ["NAME", "TEAM", "CRON", "ZONE", "NEXT", "LAST RUN", "OWNER", "PROBLEM"],
        |schedule| {
            [
                schedule.name.clone(),
                schedule.team.clone(),
                schedule.cron.clone(),
                schedule.time_zone.clone(),
                next_turn(schedule),
                schedule.last_run.clone().unwrap_or_default(),
                schedule.owner.clone(),
                schedule.problem.as_deref().map_or("", first_sentence).to_owned(),
            ]
        },
    )
}

fn print(schedule: &Schedule) {
    let run = &schedule.run;
    let command = Vec::from_iter(run.command.iter().map(|word| shell_word(word))).join(" ");
    let rows = [
        ("name", Some(schedule.name.clone())),
        ("team", Some(schedule.team.clone())),
        ("owner", Some(schedule.owner.clone())),
        ("cron", Some(format!("{} in {}", schedule.cron, schedule.time_zone))),
        ("until", schedule.until.map(|until| until.format("%R").to_string())),
        ("next", Some(next_turn(schedule))),
        ("last run", schedule.last_run.clone()),
        ("problem", schedule.problem.clone()),
        ("repo", run.repo.clone()),
        ("branch", run.branch.clone().or(run.base.clone())),
        ("issue", run.issue.clone()),
        ("template", run.session.template.as_ref().map(Name::to_string)),
        ("agent", run.agent.as_ref().map(Name::to_string)),
        ("prompt", run.prompt.as_ref().and_then(|prompt| prompt.lines().next()).map(str::to_owned)),
        ("command", Some(command).filter(|command| !command.is_empty())),
        ("check", run.check.clone()),
        ("attempts", run.limits.attempts.map(|count| count.to_string())),
        ("artifacts", Some(run.artifacts.join(" ")).filter(|globs| !globs.is_empty())),
        ("budget", run.limits.budget_usd.map(money)),
        ("pull request", run.pr.then(|| "yes".to_owned())),
    ];
    output::table(rows.into_iter().filter_map(|(label, value)| Some([label.to_owned(), value?])));
}
