//! A new session for a folder.

use std::path::Path;

use anyhow::Result;
use paddock_client::{api::Client, error::problem_code, output};
use paddock_protocol::{
    Name,
    api::{CreateSession, InteractiveAgent, ProblemCode, Secret, Session},
};
use paddock_sync::laptop::Start;
use reqwest::Method;

use super::record::{self, LABEL, Record, Step};
use crate::commands::runs::{environment, git, project::Project, trust};

const MAX_STEM_CHARS: usize = 40;

pub struct Wanted {
    pub session: CreateSession,
    pub agent: Option<Name>,
    pub model: Option<String>,
}

pub async fn create(folder: &Path, wanted: Wanted, options: String) -> Result<Record> {
    let Wanted { session: mut request, agent, model } = wanted;
    record::check_folder(folder)?;
    let project = trusted_project(folder)?;
    let environment = project.complete(&mut request, environment::Choice::default())?;
    let client = Client::logged_in()?.in_team(request.team.clone());

    let model = model.or(project.keys.model.clone().filter(|_| project.keys.agent == agent));
    let interactive = match &agent {
        Some(agent) => Some(find_agent(&client, agent, model).await?),
        None => None,
    };
    let template =
        environment::template_for(&client, environment.as_ref(), &request, agent.as_ref());
    request.template = template.await?.or(request.template);
    // No build gets the agent's key.
    request.secrets.extend(interactive.iter().flat_map(|agent| agent.secret.clone()));
    request.labels.entry(LABEL.to_owned()).or_insert_with(|| stem(folder));
    let session = create_session(&client, folder, &mut request).await?;

    let reference = match request.team {
        Some(_) => format!("{}.{}", session.name, session.team),
        None => session.name.clone(),
    };
    let mut record = Record::new(folder, &session, reference, Start::Replace)?;
    record.agent = agent.zip(interactive);
    record.options = options;
    record.steps_left = vec![Step::Settings];
    let top = git::top_folder(folder).and_then(|top| Ok(top.canonicalize()?)).ok();
    if let Some(top) = top.filter(|top| top != folder) {
        output::note(&format!(
            "Only this folder is sent, without the history or the set-up of the checkout {}.",
            top.display()
        ));
    } else if request.from.is_none() {
        // A snapshot has had its set-up.
        record.steps_left.extend([Step::Install, Step::Lifecycle, Step::Setup]);
    }
    record.save().map(|()| record)
}

fn trusted_project(folder: &Path) -> Result<Project> {
    let Some(project) = Project::find(folder)? else { return Ok(Project::default()) };
    trust::require(&project)?;
    output::note(&format!("Using {}", project.path().display()));
    Ok(project)
}

/// Also fails if the agent's secret is missing, which should not take an installation to find out.
async fn find_agent(
    client: &Client,
    name: &Name,
    model: Option<String>,
) -> Result<InteractiveAgent> {
    let request = client.request(Method::GET, &["profiles", name.as_str(), "interactive"]);
    let agent: InteractiveAgent = client.fetch(request.query(&[("model", model)])).await?;
    if let Some(secret) = &agent.secret {
        client.get::<Secret>(&["secrets", secret.as_str()]).await?;
    }
    Ok(agent)
}

/// Without a name, the session is called after the folder.
async fn create_session(
    client: &Client,
    folder: &Path,
    request: &mut CreateSession,
) -> Result<Session> {
    if request.name.is_some() {
        return client.create_session(request).await;
    }
    request.name = stem(folder).parse().ok();
    match client.create_session(request).await {
        Err(error) if problem_code(&error) == Some(ProblemCode::NameTaken) => {
            let suffix = uuid::Uuid::new_v4().simple().to_string();
            request.name = format!("{}-{suffix:.4}", stem(folder)).parse().ok();
            client.create_session(request).await
        }
        created => created,
    }
}

/// What of the folder's name can be in a session's.
fn stem(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let words =
        name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let stem = format!("{:.MAX_STEM_CHARS$}", Vec::from_iter(words).join("-"));
    stem.trim_end_matches('-').parse::<Name>().map_or("work".to_owned(), |name| name.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_folder_gives_a_valid_name() {
        let long = format!("/{}_b", "a".repeat(39));
        for (folder, expected) in
            [("/x/My App_v2.0", "my-app-v2-0"), ("/日本", "work"), (&long, &long[1..40])]
        {
            assert_eq!(stem(Path::new(folder)), expected);
        }
    }
}
