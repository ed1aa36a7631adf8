//! Runs the stages that are not cached, in one builder session.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use paddock_protocol::{
    BuildId, Name, Resources, SessionId, TeamId,
    api::{ExecEnding, PolicyChoice, RegistryLogin, SessionState, User},
    guest::{Channel, Command, Exit, Pipe, Process, Target, Tool},
    host_link::{Goal, Image},
    template::Definition,
    text::printable,
};

use super::{
    lifecycle::TIME_LIMIT,
    log::{Log, StepOutput},
    plan::{Plan, Stage, Work},
};
use crate::{
    catalog::templates::{ProcessDefaults, lock_layers},
    error::{Error, Result},
    identity::principal::SYSTEM,
    platform::{app::App, clock, objects},
    sessions::{
        self,
        access::Access,
        draft::{Draft, Part, Settings, generate_name},
        guest::{Attachment, Output},
        lifecycle,
        overlay::Overlay,
        policy::change,
        snapshots::{self, Purpose, outcomes},
    },
};

pub struct Run {
    app: Arc<App>,
    id: BuildId,
    user: User,
    team: TeamId,
    name: Name,
    definition: Definition,
    log: Log,
    builder: OnceLock<SessionId>,
}

impl Run {
    pub fn new(
        app: Arc<App>,
        id: BuildId,
        user: User,
        team: TeamId,
        name: Name,
        definition: Definition,
    ) -> Self {
        Self {
            log: Log::new(app.db.clone(), id),
            app,
            id,
            user,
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
                self.log.say(&format!("{} (cached)", stage.title)).await?;
                continue;
            }
            let builder = self.builder(&plan).await?;
            self.log.say(&stage.title).await?;
            let failed = |error: Error| {
                Error::invalid(format!("{} failed: {error}", printable(&stage.title)))
            };
            self.work(builder, &stage.work).await.map_err(failed)?;
            self.keep_layer(builder, &stage).await?;
        }
        Ok((plan.size, plan.defaults))
    }

    /// If the stage's layer exists, it becomes this build's, and what the builder would start from.
    async fn reuse(&self, stage: &Stage, plan: &mut Plan) -> Result<bool> {
        let mut tx = self.app.db.begin().await?;
        lock_layers(&mut tx, self.team).await?;
        let layer = sqlx::query!(
            "with layer as (
                 select n.id from snapshots n join sessions s on s.id = n.session_id
                where n.layer_key = $2 and s.team_id = $3 and not n.doomed and n.state = 'done'
                  and (n.pack_id is not null or exists (
                      select from hosts where id = n.host_id and online_until > now() and not draining))
                order by n.id desc limit 1
             ), kept as (update builds set layers = layers || layer.id from layer where builds.id = $1)
             select id from layer",
            self.id.0,
            stage.key,
            self.team.0,
        );
        let Some(layer) = layer.fetch_optional(&mut *tx).await? else { return Ok(false) };
        (plan.origin.image, plan.origin.snapshot) =
            (Image::Layer(layer.id.into()), Some(layer.id.into()));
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
            private: self.user.id == SYSTEM,
            ..Settings::default()
        };
        let (team, owner, name, origin) =
            (self.team, self.user.id, generate_name("build"), plan.origin.clone());
        let draft =
            Draft { team, owner, name, origin, size: plan.size, part: Part::Builder, settings };
        let mut tx = self.app.db.begin().await?;
        let id = draft.write(&mut tx).await?;
        let overlay = Overlay { allow: Vec::new(), ..draft.settings.access.overlay.clone() };
        change::check_new(&sessions::load(&mut *tx, id).await?.policy, &overlay)?;
        sqlx::query!("update builds set session_id = $2 where id = $1", self.id.0, id.0)
            .execute(&mut *tx)
            .await?;
        lifecycle::record(
            &mut tx,
            &self.user.name,
            id,
            "session.create",
            Some(format!("to build {}", self.name)),
        )
        .await?;
        tx.commit().await?;
        let _ = self.builder.set(id);
        self.log.say(&format!("Starting the session {}", draft.name)).await?;
        lifecycle::settle(&self.app, id, SessionState::Running).await?;
        Ok(id)
    }

    pub async fn dismiss_builder(&self) -> Result<()> {
        match self.builder.get() {
            Some(builder) => {
                lifecycle::halt(&self.app.db, &self.user.name, *builder, Goal::Deleted).await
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
                    self.log.output(line.as_bytes()).await?;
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
        let (stored, actor) =
            (sessions::load(&self.app.db, builder).await?, self.user.name.clone());
        let name = stored.session.name.clone();
        let attachment = Attachment::start(
            self.app.clone(),
            actor,
            stored,
            Target::Process(process),
            Channel::default(),
        );
        let feed = async {
            let mut input = pin!(input);
            while let Some(bytes) = input.next().await.transpose()? {
                let _ = attachment.channel.write(Pipe::Stdin, bytes).await;
            }
            let _ = attachment.channel.end(None).await;
            Ok(())
        };
        let follow = async {
            let mut output = StepOutput::new(&self.log);
            let exit = loop {
                match attachment.output().await? {
                    Output::Data(_, bytes) => output.write(&bytes).await?,
                    Output::Cut(_) => {}
                    Output::Exit(exit) => break exit,
                }
            };
            attachment.channel.close();
            let hint = match output.finish().await?.contains("No space left") {
                true => "The disk is full. Raise `disk` in the template".to_owned(),
                false => format!(
                    "`paddock denials {name}` shows what was denied, and `paddock audit {name}` all that it did"
                ),
            };
            match exit {
                Exit::Code(0) => Ok(()),
                _ => Err(Error::invalid(format!(
                    "it ended with status {}. {hint}",
                    ExecEnding::from(exit).exit_code
                ))),
            }
        };
        tokio::try_join!(feed, follow).map(drop)
    }

    async fn keep_layer(&self, builder: SessionId, stage: &Stage) -> Result<()> {
        let mut tx = self.app.db.begin().await?;
        lock_layers(&mut tx, self.team).await?;
        let (stored, label) = (lifecycle::lock(&mut tx, builder).await?, hex::encode(&stage.key));
        let layer =
            snapshots::order(&mut tx, &stored, self.user.id, &label, Purpose::Layer(&stage.key))
                .await?;
        let kept = sqlx::query!(
            "update builds set layers = layers || $2::uuid where id = $1",
            self.id.0,
            layer.0
        );
        if kept.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::invalid("the template was deleted"));
        }
        tx.commit().await?;
        outcomes::wait(&self.app, builder, layer.0, "snapshot_failed").await
    }
}
