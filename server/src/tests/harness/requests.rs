//! The requests that most tests make.

use serde_json::{Value, json};

use super::{Answer, Client, eventually, text};

/// Puts the fields of `extra` into `base`, at any depth.
fn merged(mut base: Value, extra: Value) -> Value {
    let Value::Object(fields) = extra else { return extra };
    for (name, value) in fields {
        base[&name] = merged(base[&name].take(), value);
    }
    if base.is_null() { json!({}) } else { base }
}

impl Client {
    pub async fn add_team(&self, name: &str) {
        self.post("/v1/teams", json!({"name": name})).await.ok();
    }

    /// Returns a client that acts as the new user.
    pub async fn add_user(&self, name: &str, team: &str, role: &str) -> Self {
        self.post("/v1/users", json!({"name": name, "team": team, "role": role})).await.ok();
        self.add_token(json!({"user": name})).await
    }

    /// Returns a client that uses the new API key.
    pub async fn add_token(&self, fields: Value) -> Self {
        let token = self.post("/v1/tokens", merged(json!({"name": "test"}), fields)).await.ok();
        self.with_token(&text(&token["secret"]))
    }

    /// Asks for a session, and waits until it runs.
    pub async fn create(&self, name: &str, fields: Value) -> Answer {
        self.post("/v1/sessions?wait=true", merged(json!({"name": name}), fields)).await
    }

    /// Pauses, resumes, stops or starts a session, and waits for its host.
    pub async fn change(&self, session: &str, verb: &str) -> Answer {
        self.post(&format!("/v1/sessions/{session}/{verb}?wait=true"), json!({})).await
    }

    pub async fn remove(&self, session: &str) -> Answer {
        self.delete(&format!("/v1/sessions/{session}?wait=true")).await
    }

    pub async fn session(&self, name: &str) -> Value {
        self.get(&format!("/v1/sessions/{name}")).await.ok()
    }

    pub async fn state(&self, session: &str) -> String {
        text(&self.session(session).await["state"])
    }

    #[track_caller]
    pub fn until_session(&self, name: &str, state: &str) -> impl Future<Output = Value> {
        eventually(async move || self.session(name).await, move |it| it["state"] == state)
    }

    /// Makes an E2B sandbox, and returns its id.
    pub async fn create_sandbox(&self, fields: Value) -> String {
        text(&self.post("/e2b/sandboxes", fields).await.ok()["sandboxID"])
    }

    /// Asks for a run. Unless `fields` names an agent, it is the run of a plain command.
    pub async fn start_run(&self, name: &str, fields: Value) -> Answer {
        let mut request = json!({"session": {"name": name}, "repo": "forge.test/acme/web"});
        match fields.get("agent") {
            Some(_) => request["prompt"] = json!("Mend it"),
            None => request["command"] = json!(["work"]),
        }
        self.post("/v1/runs", merged(request, fields)).await
    }

    pub async fn run(&self, name: &str) -> Value {
        self.get(&format!("/v1/runs/{name}")).await.ok()
    }

    pub async fn cancel(&self, run: &str) {
        self.post(&format!("/v1/runs/{run}/cancel"), json!({})).await.ok();
    }

    #[track_caller]
    pub fn until_run(&self, name: &str, state: &str) -> impl Future<Output = Value> {
        eventually(async move || self.run(name).await, move |it| it["state"] == state)
    }

    /// Waits until the run has ended, which must be with `outcome`, and returns its report.
    pub async fn report(&self, run: &str, outcome: &str) -> Value {
        let path = format!("/v1/runs/{run}?wait=true");
        eventually(async || self.get(&path).await.ok(), |it| it["state"] == "ended").await;
        let report = self.get(&format!("/v1/runs/{run}/report")).await.ok();
        assert_eq!(report["outcome"], outcome, "{report:#}");
        report
    }
}
