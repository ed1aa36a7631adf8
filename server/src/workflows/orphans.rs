//! Objects, and hosts' snapshots and volumes, that the database does not know.
//!
//! The database may have been restored from a backup, and an orphan may then be the only copy of newer
//! work. So only an admin's request removes an orphan.

use std::collections::HashSet;

use chrono::TimeDelta;
use futures_util::TryStreamExt;
use object_store::{ObjectMeta, path::Path as Key};
use paddock_protocol::{
    HostId,
    api::{Orphan, Orphans, User},
    event::Action,
    host_link::{Stored, Stream},
    text::quoted,
};

use super::{garbage, uploads};
use crate::{
    error::{Error, Result},
    platform::{app::App, clock, objects},
    trail,
};

const MAX_LISTED: usize = 1000;
/// How many objects the database is asked about at once.
const BATCH: usize = 1000;
/// A recording is stored a moment before its event.
const SEALING_TIME: TimeDelta = TimeDelta::minutes(10);

enum Place {
    Store(Key),
    Host(HostId, Stream),
}

pub async fn list(app: &App) -> Result<Orphans> {
    let mut items = Vec::from_iter(find(app).await?.into_iter().map(|(orphan, _)| orphan));
    items.sort_by_key(|orphan| orphan.modified_at);
    let count = items.len() as u64;
    let bytes = items.iter().fold(0, |sum: u64, orphan| sum.saturating_add(orphan.bytes));
    items.truncate(MAX_LISTED);
    Ok(Orphans { items, count, bytes })
}

/// Removes nothing unless each name is an orphan's.
pub async fn remove(app: &App, user: &User, names: &[String]) -> Result<()> {
    let mut wanted: HashSet<&str> = names.iter().map(|name| name.trim()).collect();
    let mut found = find(app).await?;
    found.retain(|(orphan, _)| wanted.remove(orphan.name.as_str()));
    if let Some(name) = wanted.into_iter().min() {
        return Err(Error::invalid(format!(
            "{} is not an orphan. `paddock orphan ls` lists them",
            quoted(name)
        )));
    }
    for (orphan, place) in found {
        match place {
            Place::Store(key) => app.objects.remove(&key).await?,
            Place::Host(host, removal) => garbage::ask_host(app, host, removal).await?,
        }
        let mut tx = app.db.begin().await?;
        trail::administration(
            &mut tx,
            None,
            Action::new(&user.name, "orphan.delete", Some(orphan.name)),
        )
        .await?;
        tx.commit().await?;
    }
    Ok(())
}

/// Files are listed before the database is asked, and a row is written before its file. So work that is
/// under way leaves no orphan.
async fn find(app: &App) -> Result<Vec<(Orphan, Place)>> {
    let mut found = Vec::new();
    let mut batches = app.objects.list().try_chunks(BATCH);
    while let Some(batch) = batches.try_next().await.map_err(|failure| failure.1)? {
        found.extend(unknown_objects(app, batch).await?.into_iter().map(|object| {
            let orphan = Orphan {
                name: object.location.to_string(),
                bytes: object.size,
                modified_at: object.last_modified,
            };
            (orphan, Place::Store(object.location))
        }));
    }
    let hosts = sqlx::query!("select id, name from hosts where id = any($1)", &app.links.hosts());
    for host in hosts.fetch_all(&app.db).await? {
        found.extend(on_host(app, host.id.into(), &host.name).await?);
    }
    Ok(found)
}

async fn unknown_objects(app: &App, mut batch: Vec<ObjectMeta>) -> Result<Vec<ObjectMeta>> {
    let keys = Vec::from_iter(batch.iter().map(|object| object.location.to_string()));
    // `platform/objects.rs` has the keys' forms. Each has the id of what it belongs to after its folder.
    let unknown = sqlx::query_scalar!(
        r#"select key as "key!" from unnest($1::text[]) as key,
               lateral (select substring(key from '^[a-z]+/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})')::uuid as owner) it
           where not case split_part(key, '/', 1)
               when 'snapshots' then exists (select from packs where id = owner)
               when 'runs' then exists (select from runs where id = owner)
               when 'uploads' then exists (
                   select from uploads where team_id = owner and strpos(key, encode(digest, 'hex')) > 0)
               when 'recordings' then exists (
                   select from events where session_id = owner and kind = 'recording' and strpos(key, detail ->> 'id') > 0)
               else false end"#,
        &keys,
    );
    let unknown = HashSet::<String>::from_iter(unknown.fetch_all(&app.db).await?);
    // The first release kept no list of uploads.
    let needed = uploads::needed(app).await?;
    batch.retain(|object| {
        let key = object.location.as_ref();
        let is_sealing =
            key.starts_with("recordings/") && clock::now() < object.last_modified + SEALING_TIME;
        let is_needed =
            objects::digest_of_upload(key).is_some_and(|digest| needed.contains(digest));
        unknown.contains(key) && !is_sealing && !is_needed
    });
    Ok(batch)
}

async fn on_host(app: &App, host: HostId, name: &str) -> Result<Vec<(Orphan, Place)>> {
    let stored: Vec<Stored> = app.links.ask(host, Stream::Inventory).await.unwrap_or_default();
    let known = sqlx::query_scalar!(
        r#"select snapshot_id as "id!" from snapshot_copies where host_id = $1
           union select snapshot_id from snapshot_needs where host_id = $1
           union select id from volumes where host_id = $1"#,
        host.0,
    );
    let known = HashSet::<uuid::Uuid>::from_iter(known.fetch_all(&app.db).await?);
    let describe = |Stored { id, is_volume, bytes, modified_at }| {
        let (folder, removal) = match is_volume {
            true => ("volumes", Stream::RemoveVolume(id.into())),
            false => ("snapshots", Stream::RemoveSnapshot(id.into())),
        };
        (
            Orphan { name: format!("hosts/{name}/{folder}/{id}"), bytes, modified_at },
            Place::Host(host, removal),
        )
    };
    Ok(stored.into_iter().filter(|it| !known.contains(&it.id)).map(describe).collect())
}
