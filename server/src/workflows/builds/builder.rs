//! Runs the stages of a build that are not cached, in one builder session. A Dockerfile gets a session of its
//! own before that one.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use paddock_protocol::{
    BuildId, Name, Resources, SessionId, SnapshotId, TeamId,
    api::{PolicyChoice, SessionState},
    guest::{LayerCompression, Tool},
    host_link::{Goal, Image},
    run::Supervision,
    template::Definition,
    text::printable,
};
use tempfile::TempPath;
use tokio::sync::Mutex;

use super::{
    devcontainer,
    dockerfile::Dockerfile,
    guest::Guest,
    image::Logins,
    layers,
    log::Log,
    plan::{Plan, Stage, Work},
};
use crate::{
    catalog::templates::{ProcessDefaults, builds},
    error::{Error, Result, TemplateError},
    identity::principal::{Principal, SYSTEM},
    platform::{app::App, clock, leases::Fence, objects},
    sessions::{
        self,
        access::Access,
        admission,
        draft::{Draft, SessionKind, Settings},
        intent, lifecycle,
        names::generate_name,
        overlay::Overlay,
        policy::change,
        settling,
        snapshots::{self, outcomes},
        store::snapshots::Purpose,
    },
};

pub const TIME_LIMIT: Duration = Duration::from_secs(6 * 3600);

pub struct Builder {
    app: Arc<App>,
    id: BuildId,
    fence: Fence,
    principal: Principal,
    team: TeamId,
    name: Name,
    definition: Definition,
    /// Takes the place of the definition's grants.
    access: Option<Access>,
    log: Log,
    /// The session that has been started and not yet dismissed.
    builder: Mutex<Option<SessionId>>,
}

impl Builder {
    pub fn new(
        app: Arc<App>,
        id: BuildId,
        fence: Fence,
        principal: Principal,
        team: TeamId,
        name: Name,
        definition: Definition,
    ) -> Self {
        Self {
            log: Log::new(app.db.clone(), id, fence),
            app,
            id,
            fence,
            principal,
            team,
            name,
            definition,
            access: None,
            builder: Mutex::default(),
        }
    }

    pub fn with_access(self, access: Option<Access>) -> Self {
        Self { access, ..self }
    }

    pub async fn build(
        &self,
        no_cache: bool,
        logins: &Logins,
    ) -> Result<(Resources, ProcessDefaults)> {
        for note in devcontainer::notes(&self.definition)? {
            self.log.heading(&printable(&note)).await?;
        }
        let mut plan = Plan::new(&self.app, self.team, &self.definition, logins).await?;
        let mut may_reuse = !no_cache;
        for stage in std::mem::take(&mut plan.stages) {
            if let Work::Build(dockerfile) = &stage.work {
                for note in dockerfile.notes() {
                    self.log.heading(&note).await?;
                }
            }
            may_reuse = may_reuse && self.reuse(&stage, &mut plan).await?;
            if may_reuse {
                self.log.heading(&format!("{} (cached)", stage.title)).await?;
                continue;
            }
            let guest = self.builder(&plan).await?;
            self.log.heading(&stage.title).await?;
            let failed = |error: Error| {
                TemplateError::build_failed(format!("{} failed: {error}", printable(&stage.title)))
            };
            self.work(guest, &plan, &stage.work).await.map_err(failed)?;
            self.keep_layer(self.builder(&plan).await?.session, &stage).await?;
        }
        Ok((plan.size, plan.defaults))
    }

    /// If the stage's layer exists, that layer becomes this build's, and is what the builder would start
    /// from.
    async fn reuse(&self, stage: &Stage, plan: &mut Plan) -> Result<bool> {
        let mut tx = self.fence.begin(&self.app.db).await?;
        layers::lock(&mut tx, self.team).await?;
        let layer = sqlx::query_scalar!(
            "select n.id from snapshots n join sessions s on s.id = n.session_id
             where n.layer_key = $1 and s.team_id = $2 and not n.is_garbage and n.state = 'done'
                 and (n.pack_id is not null or exists (
                     select from hosts where id = n.host_id and online_until > now() and not draining))
             order by n.id desc limit 1",
            stage.key,
            self.team.0,
        );
        let Some(layer) = layer.fetch_optional(&mut *tx).await?.map(SnapshotId) else {
            return Ok(false);
        };
        builds::add_layer(&mut tx, self.id, layer).await?;
        plan.origin.image = Image::Layer(layer);
        plan.origin.snapshot = Some(layer);
        tx.commit().await?;
        Ok(true)
    }

    /// Starts a session, unless the build has one.
    async fn builder(&self, plan: &Plan) -> Result<Guest<'_>> {
        let started = *self.builder.lock().await;
        let session = match started {
            Some(session) => session,
            None => self.start_session(plan).await?,
        };
        Ok(Guest { app: &self.app, actor: self.principal.name(), session, log: &self.log })
    }

    async fn start_session(&self, plan: &Plan) -> Result<SessionId> {
        let Definition { policy, presets, allow, secrets, passthrough, requests, push, .. } =
            self.definition.clone();
        let policy =
            policy.map_or_else(|| PolicyChoice::Inline(Default::default()), PolicyChoice::Named);
        let overlay = Overlay { presets, allow, passthrough, requests, push, ..Overlay::default() };
        let access = match self.access.clone() {
            Some(access) => access,
            None => {
                Access::new(
                    &self.app.db,
                    self.team,
                    self.principal.owner(),
                    Some(policy),
                    overlay,
                    &secrets,
                )
                .await?
            }
        };
        // A build on a run's terms has no file of its own, so its host is to give a run's remedies.
        let run = self
            .access
            .as_ref()
            .map(|_| Supervision { jobs: "build-".to_owned(), ..Supervision::default() });
        let settings = Settings {
            access,
            run,
            expires_at: Some(clock::now() + TIME_LIMIT),
            // Whoever enters a builder can change what it builds.
            private: self.principal.owner() == SYSTEM,
            ..Settings::default()
        };
        let team = self.team;
        let owner = self.principal.owner();
        let name = generate_name("build");
        let origin = plan.origin.clone();
        let draft = Draft {
            team,
            owner,
            name,
            origin,
            size: plan.size,
            kind: SessionKind::Builder,
            settings,
        };
        let mut tx = self.fence.begin(&self.app.db).await?;
        let id = admission::admit(&mut tx, &draft).await?;
        let overlay = Overlay { allow: Vec::new(), ..draft.settings.access.overlay.clone() };
        change::check_new(&sessions::load(&mut *tx, id).await?.policy, &overlay)?;
        builds::add_builder(&mut tx, self.id, id).await?;
        intent::record(
            &mut tx,
            self.principal.name(),
            id,
            "session.create",
            Some(format!("to build {}", self.name)),
        )
        .await?;
        tx.commit().await?;
        *self.builder.lock().await = Some(id);
        self.log.heading(&format!("Starting the session {}", draft.name)).await?;
        settling::settle(&self.app, id, SessionState::Running).await?;
        Ok(id)
    }

    pub async fn dismiss(&self) -> Result<()> {
        let mut builder = self.builder.lock().await;
        if let Some(session) = *builder {
            lifecycle::halt(&self.app.db, self.principal.name(), session, Goal::Deleted).await?;
        }
        *builder = None;
        Ok(())
    }

    async fn work(&self, guest: Guest<'_>, plan: &Plan, work: &Work) -> Result<()> {
        match work {
            Work::Run { process, input } => {
                if let Some(user) = process.user.clone().filter(|user| user != "root") {
                    guest.tool(Tool::GiveWorkspace { user }, stream::empty()).await?;
                }
                let Some(upload) = input else {
                    return guest.run(process.clone(), stream::empty()).await;
                };
                let content = self.app.objects.read(&objects::upload(self.team, *upload)).await?;
                guest.run(process.clone(), content).await
            }
            Work::Unpack(image) => {
                for (layer, number) in image.layers.iter().zip(1..) {
                    self.log.output(&image.progress(number, layer)).await?;
                    let apply = Tool::ApplyLayer { compression: layer.compression()? };
                    guest.tool(apply, image.read(layer).await?).await?;
                }
                guest.tool(Tool::AdoptImage, image.read(&image.config).await?).await
            }
            Work::Build(dockerfile) => {
                let tar = self.build_and_dismiss(guest, dockerfile).await?;
                let guest = self.builder(plan).await?;
                self.log.heading("Unpack the image").await?;
                let apply = Tool::ApplyLayer { compression: LayerCompression::None };
                guest.tool(apply, objects::read_file(&tar, 0, u64::MAX).await?).await?;
                guest.tool(Tool::AdoptImage, stream::empty()).await
            }
        }
    }

    /// Waits until the session is gone, so that a build never needs room or quota for two.
    async fn build_and_dismiss(
        &self,
        guest: Guest<'_>,
        dockerfile: &Dockerfile,
    ) -> Result<TempPath> {
        let tar = dockerfile.build(guest).await?;
        self.dismiss().await?;
        sessions::wait(&self.app, guest.session, settling::DELETE_WAIT, settling::is_gone).await?;
        Ok(tar)
    }

    async fn keep_layer(&self, builder: SessionId, stage: &Stage) -> Result<()> {
        let mut tx = self.fence.begin(&self.app.db).await?;
        layers::lock(&mut tx, self.team).await?;
        let stored = intent::lock(&mut tx, builder).await?;
        let label = hex::encode(&stage.key);
        let layer = snapshots::order(
            &mut tx,
            &stored,
            self.principal.owner(),
            &label,
            Purpose::Layer(&stage.key),
        )
        .await?;
        if !builds::add_layer(&mut tx, self.id, layer).await? {
            return Err(TemplateError::build_failed("the template was deleted"));
        }
        tx.commit().await?;
        outcomes::await_snapshot(&self.app, builder, layer).await
    }
}
