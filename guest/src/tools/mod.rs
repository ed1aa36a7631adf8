//! The agent as a short-lived process of some user. See [`Tool`].

mod buildah;
mod files;
mod folders;
mod image;
mod layer;
mod output;
mod tar_path;
mod watch;

use std::io::{self, ErrorKind, stdin};

use anyhow::Result;
use paddock_protocol::guest::{Tool, tool_status};

pub fn main(request: &str) -> Result<()> {
    if let Err(error) = run(serde_json::from_str(request)?) {
        eprintln!("{error:#}");
        let status = match error.root_cause().downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::NotFound) => tool_status::NOT_FOUND,
            Some(ErrorKind::PermissionDenied) => tool_status::DENIED,
            Some(ErrorKind::StorageFull) => tool_status::NO_SPACE,
            _ => tool_status::OTHER,
        };
        std::process::exit(status.into());
    }
    Ok(())
}

fn run(tool: Tool) -> Result<()> {
    match tool {
        Tool::ApplyLayer { compression } => layer::apply(stdin().lock(), compression, "/".as_ref()),
        Tool::AdoptImage => image::adopt(),
        Tool::Buildah { arguments } => buildah::run(&arguments),
        Tool::GiveWorkspace { user } => image::give_workspace(&user),
        Tool::Configure(settings) => image::configure(settings),
        Tool::Unpack { path } => folders::unpack(path.as_ref()),
        Tool::Pack { path } => folders::pack(path.as_ref()),
        Tool::Read { path } => files::read(path.as_ref()),
        Tool::Write { path, mode, modified_at, seal } => {
            files::write(path.as_ref(), mode, modified_at, seal)
        }
        Tool::Stat { path } => output::print_json(&files::describe(path.as_ref())?),
        Tool::List { path, after, limit } => files::list(path.as_ref(), after, limit),
        Tool::Usage => files::usage(),
        Tool::MakeFolder { path } => Ok(std::fs::create_dir_all(path)?),
        Tool::Move { from, to } => Ok(std::fs::rename(from, to)?),
        Tool::Remove { path, recursive } => files::remove(path.as_ref(), recursive),
        Tool::Sync { path } => {
            let output = std::fs::File::from(rustix::io::dup(io::stdout())?);
            paddock_sync::guest::serve(path.as_ref(), stdin(), output)
        }
        Tool::Watch { path, recursive } => watch::watch(path.as_ref(), recursive),
    }
}
