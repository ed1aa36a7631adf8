//! `template`.

pub mod checkout;
pub mod context;
pub mod devcontainer;
pub mod login;
mod options;
mod patterns;
pub mod uploads;

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use paddock_client::{
    api::{Client, Precondition},
    output::{self, Format},
};
use paddock_protocol::{
    Name,
    api::{Build, BuildLog, StartBuild, Template, wire_name},
};
use reqwest::Method;

use self::{login::Login, options::Options};
use super::InTeam;

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// Build a template from a TOML file, a Dockerfile or a dev container. Steps that have not changed are not run again
    Build {
        /// The template to make or replace
        name: Name,
        #[command(flatten)]
        options: Box<Options>,
        /// Run every step, also those that have not changed
        #[arg(long)]
        no_cache: bool,
        /// Refuse if the template exists
        #[arg(long)]
        new: bool,
        #[command(flatten)]
        login: Login,
    },
    /// Pull a template's image and run every step again, for updates. Its sessions are not touched
    Rebuild {
        /// The template to build again
        name: Name,
        #[command(flatten)]
        login: Login,
    },
    /// Print the last build's log, and follow it if it is still going
    Logs {
        /// The template whose log to print
        name: Name,
    },
    /// List templates
    Ls,
    /// Show a template
    Show {
        /// The template to show
        name: Name,
    },
    /// Delete a template. Its sessions are not touched
    Rm {
        /// The template to delete
        name: Name,
    },
}

impl InTeam<TemplateCommand> {
    pub async fn run(self, format: Format) -> Result<()> {
        let (client, command) = self.open()?;
        let headings = ["NAME", "FROM", "BUILT", "LAST BUILD"];
        let get = async |name: &Name| client.get::<Template>(&["templates", name.as_str()]).await;
        let precondition =
            Precondition::absent_if(matches!(command, TemplateCommand::Build { new: true, .. }));
        let (name, request) = match command {
            TemplateCommand::Ls => {
                return format.list(&client.all(&["templates"], &()).await?, headings, row);
            }
            TemplateCommand::Show { name } => return format.one(&get(&name).await?, headings, row),
            TemplateCommand::Rm { name } => {
                return client.delete(&["templates", name.as_str()]).await;
            }
            TemplateCommand::Logs { name } => {
                let build = get(&name)
                    .await?
                    .last_build
                    .with_context(|| format!("{name} is built in, and has no log"))?;
                return follow(&client, &build, output::line).await;
            }
            TemplateCommand::Rebuild { name, login } => {
                let last_build = get(&name).await?.last_build;
                let definition = last_build.map(|build| build.definition).unwrap_or_default();
                let registry_logins = login.find(&definition)?;
                (name, StartBuild { no_cache: true, registry_logins, ..StartBuild::default() })
            }
            TemplateCommand::Build { name, options, no_cache, login, new: _ } => {
                let (mut definition, folder) = options.read(&name)?;
                match definition.devcontainer {
                    Some(_) => devcontainer::send(&client, &mut definition, &folder).await?,
                    None => uploads::send(&client, &mut definition, &folder).await?,
                }
                let registry_logins = login.find(&definition)?;
                let definition = Some(definition);
                (name, StartBuild { definition, no_cache, registry_logins, registry_login: None })
            }
        };
        let post =
            client.request_if(precondition, Method::POST, &["templates", name.as_str(), "builds"]);
        let build = client.fetch(post.json(&request)).await?;
        follow(&client, &build, output::note).await?;
        format.show(&get(&name).await?, |template| output::line(&template.name))
    }
}

fn row(template: &Template) -> [String; 4] {
    let Some(Build { definition, state, error, .. }) = template.last_build.clone() else {
        return [&template.name, "built in", "", ""].map(String::from);
    };
    [
        template.name.clone(),
        definition.source().to_owned(),
        template.built_at.map_or("never".to_owned(), output::local_time),
        error.unwrap_or_else(|| wire_name(&state)),
    ]
}

/// Prints a build's log until the build ends, and fails if the build does.
pub async fn follow(client: &Client, build: &Build, print: fn(&str)) -> Result<()> {
    let id = build.id.to_string();
    let mut cursor = None;
    let mut unfinished = String::new();
    loop {
        let request =
            client.request(Method::GET, &["builds", &id, "log"]).query(&[("cursor", cursor)]);
        let BuildLog { build, text, next_cursor } = client.fetch(request).await?;
        unfinished += &text;
        let whole = unfinished.rfind('\n').filter(|_| next_cursor.is_some()).map(|end| end + 1);
        let whole = whole.unwrap_or(if next_cursor.is_some() { 0 } else { unfinished.len() });
        for line in unfinished.drain(..whole).as_str().lines() {
            // A progress bar redraws its line, and only its last state is shown.
            let last_state = line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default();
            print(&last_state.replace('\t', "    "));
        }
        cursor = next_cursor;
        match (cursor, build.error) {
            (Some(_), _) => {}
            (None, Some(error)) => bail!(error),
            (None, None) => return Ok(()),
        }
    }
}
