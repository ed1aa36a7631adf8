//! An empty Postgres cluster that testbeds copy, since making a cluster takes a quarter of their
//! start.

use std::{io::Write, process::Stdio, sync::LazyLock};

use crate::{World, programs::programs};

const MAKE: &str = "paddock up --no-host --no-install
    psql -q -h $PADDOCK_DIR/postgres -U paddock postgres -c 'drop schema public cascade; create schema public'
    paddock down
    tar -C up -cf cluster.tar postgres";

static ARCHIVE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let world = World::create(&World::unique_name(), &programs(), false);
    let world = world.unwrap_or_else(|error| panic!("{error:#}"));
    world.run(MAKE).ok();
    std::fs::read(world.folder.join("cluster.tar")).unwrap_or_else(|error| panic!("{error}"))
});

/// Puts a copy where `paddock up` looks for its database.
pub fn copy_into(world: &World) -> anyhow::Result<()> {
    let mut tar = world.command("mkdir -m 755 up; tar -C up -x").stdin(Stdio::piped()).spawn()?;
    tar.stdin.take().map(|mut input| input.write_all(&ARCHIVE)).transpose()?;
    anyhow::ensure!(tar.wait()?.success(), "cannot unpack the cluster");
    Ok(())
}
