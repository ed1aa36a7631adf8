//! Objects, and hosts' snapshots and volumes, that the database does not know.
//!
//! The database may have been restored from a backup, and an orphan may then be the only copy of newer
//! work. So only an admin's request removes an orphan.

use std::collections::{BTreeMap, HashSet};

use chrono::TimeDelta;
use futures_util::{StreamExt, TryStreamExt, stream};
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
    error::{Error, HostError, Result},
    platform::{app::App, clock, objects},
    trail,
};

const MAX_LISTED: usize = 1000;
/// How many objects the database is asked about at once.
const BATCH: usize = 1000;
const HOSTS_AT_ONCE: usize = 16;
/// A recording is stored a moment before its event.
const SEALING_TIME: TimeDelta = TimeDelta::minutes(10);

enum Place {
    Store(Key),
    Host(HostId, Stream),
}

pub async fn list(app: &App) -> Result<Orphans> {
    let mut oldest = BTreeMap::new();
    let mut count = 0;
    let mut bytes = 0u64;
    let silent_hosts = find(app, |orphan, _| {
        count += 1;
        bytes = bytes.saturating_add(orphan.bytes);
        oldest.insert((orphan.modified_at, orphan.name.clone()), orphan);
        if oldest.len() > MAX_LISTED {
            oldest.pop_last();
        }
    })
    .await?;
    Ok(Orphans { items: oldest.into_values().collect(), count, bytes, silent_hosts })
}

/// Removes nothing unless each name is an orphan's.
pub async fn remove(app: &App, user: &User, names: &[String]) -> Result<()> {
    let mut wanted: HashSet<&str> = names.iter().map(|name| name.trim()).collect();
    let mut found = Vec::new();
    let silent_hosts = find(app, |orphan, place| {
        if wanted.remove(orphan.name.as_str()) {
            found.push((orphan, place));
        }
    })
    .await?;
    if let Some(name) = wanted.into_iter().min() {
        return Err(match silent_hosts.iter().find(|host| name.starts_with(&prefix_of(host))) {
            Some(host) => HostError::Away(format!("the host {host} did not list its files")).into(),
            None => Error::invalid(format!(
                "{} is not an orphan. `paddock orphan ls` lists them",
                quoted(name)
            )),
        });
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

/// Gives each orphan to `visit`, and returns the names of the hosts that did not answer.
///
/// Files are listed before the database is asked, and a row is written before its file. So work that is
/// under way leaves no orphan.
async fn find(app: &App, mut visit: impl FnMut(Orphan, Place)) -> Result<Vec<String>> {
    let mut batches = app.objects.list().try_chunks(BATCH);
    while let Some(batch) = batches.try_next().await.map_err(|failure| failure.1)? {
        for object in unknown_objects(app, batch).await? {
            let orphan = Orphan {
                name: object.location.to_string(),
                bytes: object.size,
                modified_at: object.last_modified,
            };
            visit(orphan, Place::Store(object.location));
        }
    }
    let hosts = sqlx::query!("select id, name from hosts where not revoked order by name");
    let hosts = hosts.fetch_all(&app.db).await?;
    let mut answers = stream::iter(hosts)
        .map(|host| async move { (on_host(app, host.id.into(), &host.name).await, host.name) })
        .buffered(HOSTS_AT_ONCE);
    let mut silent_hosts = Vec::new();
    while let Some((answer, name)) = answers.next().await {
        match answer? {
            Some(found) => found.into_iter().for_each(|(orphan, place)| visit(orphan, place)),
            None => silent_hosts.push(name),
        }
    }
    Ok(silent_hosts)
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
    if unknown.is_empty() {
        return Ok(Vec::new());
    }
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

/// `None` if the host does not answer.
async fn on_host(app: &App, host: HostId, name: &str) -> Result<Option<Vec<(Orphan, Place)>>> {
    let Some(stored) = app.links.ask::<Vec<Stored>>(host, Stream::Inventory).await else {
        return Ok(None);
    };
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
            Orphan { name: format!("{}{folder}/{id}", prefix_of(name)), bytes, modified_at },
            Place::Host(host, removal),
        )
    };
    Ok(Some(stored.into_iter().filter(|it| !known.contains(&it.id)).map(describe).collect()))
}

/// How the names of a host's orphans begin.
fn prefix_of(host: &str) -> String {
    format!("hosts/{host}/")
}
