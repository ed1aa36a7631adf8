//! Who can write to a repository. Only such people's words become an agent's instructions without a person's look.

use std::collections::HashMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, StatusCode};

use super::{
    api::Api,
    kind::{Author, Kind, items},
};
use crate::error::Result;

/// GitLab's role Developer.
const GITLAB_WRITER_LEVEL: i64 = 30;

#[derive(Clone, Copy, PartialEq)]
pub enum Right {
    Writes,
    DoesNotWrite,
    /// The forge does not tell the token.
    Unknown,
}

/// Asks the forge once about each person.
pub struct Writers<'a> {
    api: &'a Api<'a>,
    known: HashMap<Author, Right>,
}

impl<'a> Writers<'a> {
    pub fn new(api: &'a Api<'a>) -> Self {
        Self { api, known: HashMap::new() }
    }

    pub async fn right_of(&mut self, author: &Author) -> Result<Right> {
        if !self.known.contains_key(author) {
            self.known.insert(author.clone(), self.ask(author).await?);
        }
        Ok(self.known[author])
    }

    async fn ask(&self, author: &Author) -> Result<Right> {
        let api = self.api;
        let path = match api.kind() {
            _ if author.name.is_empty() => return Ok(Right::DoesNotWrite),
            Kind::GitLab => format!("/members/all/{}", author.id),
            Kind::GitHub | Kind::Gitea => {
                let name = utf8_percent_encode(&author.name, NON_ALPHANUMERIC);
                format!("/collaborators/{name}/permission")
            }
        };
        let answer = api.client.exchange(api.request(Method::GET, &path)).await?;
        let json = answer.json();
        let writes = match answer.status {
            StatusCode::NOT_FOUND => false,
            StatusCode::FORBIDDEN if api.kind() == Kind::Gitea => {
                return self.ask_as_collaborator(author).await;
            }
            status if !status.is_success() => {
                return Err(api.client.refusal("see who can write", &answer));
            }
            _ if api.kind() == Kind::GitLab => {
                json["access_level"].as_i64() >= Some(GITLAB_WRITER_LEVEL)
            }
            _ => matches!(json["permission"].as_str(), Some("write" | "admin" | "owner")),
        };
        Ok(if writes { Right::Writes } else { Right::DoesNotWrite })
    }

    /// Gitea tells others' rights only to a repository's admins. Anyone may list those who can be assigned an issue.
    /// In a person's repository those are the writers, but an organisation's list has members with lesser rights.
    async fn ask_as_collaborator(&self, author: &Author) -> Result<Right> {
        let api = self.api;
        let assignees = api.get("who can write", "/assignees").await?;
        if !items(&assignees).any(|user| user["id"] == author.id) {
            return Ok(Right::DoesNotWrite);
        }
        let teams = api.client.exchange(api.request(Method::GET, "/teams")).await?;
        let is_a_persons = teams.status == StatusCode::METHOD_NOT_ALLOWED;
        Ok(if is_a_persons { Right::Writes } else { Right::Unknown })
    }
}
