//! Runs the stages of a build that are not cached, in one builder session.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Stream, stream};
use paddock_protocol::{
    BuildId, Name, Resources, SessionId, SnapshotId, TeamId,
    api::{ExecEnding, PolicyChoice, RegistryLogin, SessionState},
    guest::{Channel, Command, Exit, Process, Target, Tool},
    host_link::{Goal, Image},
    template::Definition,
    text::printable,
};

use super::{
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
        guest::{
            Attachment,
            text::{Piece, TextOutput},
        },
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
    log: Log,
    builder: OnceLock<SessionId>,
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
            builder: OnceLock::new(),
        }
    }

    pub async fn build(
        &self,
        no_cache: bool,
        login: Option<RegistryLogin>,
    ) -> Result<(Resources, ProcessDefaults)> {
        let mut plan = Plan::new(&self.app, self.team, &self.definition, login).await?;
        for stage in std::mem::take(&mut plan.stages) {
            if !no_cache && self.builder.get().is_none() && self.reuse(&stage, &mut plan).await? {
                self.log.heading(&format!("{} (cached)", stage.title)).await?;
                continue;
            }
            let builder = self.builder(&plan).await?;
            self.log.heading(&stage.title).await?;
            let failed = |error: Error| {
                TemplateError::build_failed(format!("{} failed: {error}", printable(&stage.title)))
            };
            self.work(builder, &stage.work).await.map_err(failed)?;
            self.keep_layer(builder, &stage).await?;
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

    async fn builder(&self, plan: &Plan) -> Result<SessionId> {
        if let Some(builder) = self.builder.get() {
            return Ok(*builder);
        }
        let Definition { policy, presets, allow, secrets, passthrough, requests, push, .. } =
            self.definition.clone();
        let policy =
            policy.map_or_else(|| PolicyChoice::Inline(Default::default()), PolicyChoice::Named);
        let overlay = Overlay { presets, allow, passthrough, requests, push, ..Overlay::default() };
        let settings = Settings {
            access: Access::new(&self.app.db, self.team, Some(policy), overlay, &secrets).await?,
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
        builds::set_builder(&mut tx, self.id, id).await?;
        intent::record(
            &mut tx,
            self.principal.name(),
            id,
            "session.create",
            Some(format!("to build {}", self.name)),
        )
        .await?;
        tx.commit().await?;
        let _ = self.builder.set(id);
        self.log.heading(&format!("Starting the session {}", draft.name)).await?;
        settling::settle(&self.app, id, SessionState::Running).await?;
        Ok(id)
    }

    pub async fn dismiss(&self) -> Result<()> {
        match self.builder.get() {
            Some(builder) => {
                lifecycle::halt(&self.app.db, self.principal.name(), *builder, Goal::Deleted).await
            }
            None => Ok(()),
        }
    }

    async fn work(&self, builder: SessionId, work: &Work) -> Result<()> {
        let as_root = |tool| Process {
            command: Command::Tool(tool),
            user: Some("root".to_owned()),
            ..Process::default()
        };
        match work {
            Work::Run { process, input: None } => {
                self.run(builder, process.clone(), stream::empty()).await
            }
            Work::Run { process, input: Some(upload) } => {
                let content = self.app.objects.read(&objects::upload(self.team, *upload)).await?;
                self.run(builder, process.clone(), content).await
            }
            Work::Unpack(image) => {
                for (layer, number) in image.layers.iter().zip(1..) {
                    let line =
                        format!("layer {number} of {}, {} bytes\n", image.layers.len(), layer.size);
                    self.log.output(&line).await?;
                    let apply = Tool::ApplyLayer { compression: layer.compression()? };
                    self.run(builder, as_root(apply), image.read(layer).await?).await?;
                }
                self.run(builder, as_root(Tool::AdoptImage), stream::empty()).await
            }
        }
    }

    /// Succeeds only once the input has been read to its end, which is when a layer's digest is known.
    async fn run(
        &self,
        builder: SessionId,
        process: Process,
        input: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        let stored = sessions::load(&self.app.db, builder).await?;
        let actor = self.principal.name().to_owned();
        let name = stored.session.name.clone();
        let attachment = Attachment::start(
            self.app.clone(),
            actor,
            stored,
            Target::Process(process),
            Channel::default(),
        );
        let follow = async {
            let mut output = TextOutput::new(&attachment);
            let mut tail = OutputTail::default();
            let exit = loop {
                match output.next().await? {
                    Piece::Text { text, .. } => {
                        tail.push(&text);
                        self.log.output(&text).await?;
                    }
                    Piece::Cut(_) => {}
                    Piece::Exit(exit) => break exit,
                }
            };
            attachment.channel.close();
            let hint = match tail.tells_of_full_disk() {
                true => "The disk is full. Raise `disk` in the template".to_owned(),
                false => format!(
                    "`paddock denials {name}` shows what was denied, and `paddock audit {name}` all that it did"
                ),
            };
            match exit {
                Exit::Code(0) => Ok(()),
                _ => Err(TemplateError::build_failed(format!(
                    "it ended with status {}. {hint}",
                    ExecEnding::from(exit).exit_code
                ))),
            }
        };
        tokio::try_join!(attachment.feed(input), follow).map(drop)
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

/// The end of a step's output, which is kept even where the log had no room for it.
#[derive(Default)]
struct OutputTail(String);

impl OutputTail {
    /// Enough bytes to reach back from a package manager's summary to the error that caused the summary.
    const BYTES: usize = 4096;

    fn push(&mut self, text: &str) {
        self.0.push_str(text);
        self.0.drain(..self.0.floor_char_boundary(self.0.len().saturating_sub(Self::BYTES)));
    }

    fn tells_of_full_disk(&self) -> bool {
        self.0.contains("No space left")
    }
}
