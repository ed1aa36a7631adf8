//! SSH keys: the `ssh_keys` table.

use paddock_protocol::{
    KeyId, UserId,
    api::{AddSshKey, SshKey},
    event,
    text::printable,
};
use russh::keys::{Algorithm, HashAlg, PublicKey};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::{
    authorization::{self, Action},
    caller::Caller,
    users,
};
use crate::{
    error::{Error, KeyError, Result},
    platform::precondition::{ETag, Precondition},
    trail,
};

fn parse(text: &str) -> Result<PublicKey> {
    if text.contains("PRIVATE KEY") {
        return Err(Error::invalid("that is a private key. Send the file that ends in .pub"));
    }
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.lines().count() > 1 {
        return Err(Error::invalid("that is several lines. Add one key at a time"));
    }
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let key = PublicKey::from_openssh(&line).map_err(|_| {
        Error::invalid("that is not a public key. It is one line, such as in ~/.ssh/id_ed25519.pub")
    })?;
    let is_short = key.key_data().rsa().is_some_and(|rsa| rsa.key_size() < 2048);
    if is_short || matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_)) {
        return Err(Error::invalid(
            "that key is weak or of an unknown type. Make one with `ssh-keygen -t ed25519`",
        ));
    }
    Ok(key)
}

/// Adds an SSH key, which expires with the caller's API key. Adding an expiring key again renews that key.
pub async fn add(
    db: &PgPool,
    caller: &Caller,
    request: &AddSshKey,
    precondition: &Precondition,
) -> Result<SshKey> {
    caller.require_full_key()?;
    let user = users::credentials_owner(db, &caller.user, request.user.as_ref()).await?;
    let key = parse(&request.public_key)?;
    let comment: String = printable(key.comment().as_str_lossy()).chars().take(200).collect();
    let id = KeyId::generate();
    let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
    let mut tx = db.begin().await?;
    let saved = sqlx::query_as!(
        SshKey,
        r#"insert into ssh_keys (id, user_id, fingerprint, public_key, comment, expires_at)
         values ($1, $2, $3, $4, $5, $6)
         on conflict (fingerprint) do update
         set expires_at = case when ssh_keys.expires_at is not null then $6::timestamptz end, is_restored = false
         where ssh_keys.user_id = $2
         returning id, fingerprint, comment, created_at, expires_at,
             (select used_at from key_uses where key_id = id) as last_used_at,
             (select address from key_uses where key_id = id) as last_used_from"#, id.0, user.0,
        fingerprint,
        PublicKey::from(key.key_data().clone()).to_openssh().map_err(Error::internal)?,
        comment,
        caller.expires_at,
    )
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| Error::from(KeyError::SshKeyTaken))?;
    let former = (saved.id != id).then(|| ETag::new(saved.id));
    precondition.check(&format!("the key {fingerprint}"), former)?;
    if saved.id == id {
        let owner = request.user.as_ref().map_or(caller.user.name.clone(), ToString::to_string);
        let detail = format!("{fingerprint} for {owner}, with the id {id}");
        let action = event::Action::new(&caller.user.name, "key.add", Some(detail));
        trail::administration(&mut tx, None, action).await?;
    }
    tx.commit().await?;
    Ok(saved)
}

pub async fn list(
    db: &PgPool,
    user: UserId,
    after: Option<Uuid>,
    limit: i64,
) -> Result<Vec<SshKey>> {
    let keys = sqlx::query_as!(
        SshKey,
        r#"select id, fingerprint, comment, created_at, expires_at, used_at as "last_used_at?", address as "last_used_from?"
           from ssh_keys left join key_uses on key_id = id
           where user_id = $1 and ($2::uuid is null or id > $2) order by id limit $3"#,
        user.0,
        after,
        limit,
    );
    Ok(keys.fetch_all(db).await?)
}

/// A key that is registered.
pub struct KnownKey {
    pub id: KeyId,
    pub user: UserId,
    pub user_name: String,
    /// False for a key that has expired or waits to be adopted, and while its user is suspended.
    pub is_valid: bool,
}

pub async fn find(db: &PgPool, fingerprint: &str) -> Result<Option<KnownKey>> {
    let key = sqlx::query_as!(
        KnownKey,
        r#"select k.id, user_id as user, u.name as user_name,
                  not k.is_restored and not u.is_suspended and coalesce(expires_at > now(), true) as "is_valid!"
           from ssh_keys k join users u on u.id = user_id where fingerprint = $1"#,
        fingerprint
    );
    Ok(key.fetch_optional(db).await?)
}

pub async fn remove(db: &PgPool, caller: &Caller, id: KeyId) -> Result<()> {
    let missing = || Error::from(KeyError::SshKeyNotFound);
    let mut tx = db.begin().await?;
    let removed =
        sqlx::query!("delete from ssh_keys where id = $1 returning user_id, fingerprint", id.0);
    let removed = removed.fetch_optional(&mut *tx).await?.ok_or_else(missing)?;
    authorization::require(
        &caller.user,
        Action::ManageCredentials(removed.user_id.into()),
        missing,
    )?;
    let action = event::Action::new(
        &caller.user.name,
        "key.remove",
        Some(format!("{}, with the id {id}", removed.fingerprint)),
    );
    trail::administration(&mut tx, None, action).await?;
    Ok(tx.commit().await?)
}

pub async fn remove_all(tx: &mut PgConnection, user: UserId) -> Result<()> {
    sqlx::query!("delete from ssh_keys where user_id = $1", user.0).execute(tx).await?;
    Ok(())
}

pub async fn set_all_suspended(tx: &mut PgConnection, is_suspended: bool) -> Result<()> {
    sqlx::query!("update ssh_keys set is_restored = $1 where is_restored <> $1", is_suspended)
        .execute(tx)
        .await?;
    Ok(())
}
