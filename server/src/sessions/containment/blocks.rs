//! The `blocks` table: a deny list for the whole installation. Blocks are no part of a session's stored policy, and
//! are added to each intent as it goes out.

use paddock_protocol::{
    api::{Block, ChangeBlock, User},
    event,
    policy::{MAX_RULES, Rule},
};
use sqlx::{PgExecutor, Postgres, Transaction};

use super::{
    awake,
    confirmation::{self, Awaited},
    parse_reason,
};
use crate::{
    catalog::amendment,
    error::{ContainmentError, Error, Result},
    identity::authorization,
    platform::app::App,
    sessions::intent,
    trail,
};

pub async fn list(db: impl PgExecutor<'_>) -> Result<Vec<Block>> {
    let blocks = sqlx::query_as!(
        Block,
        "select rule, u.name as actor, reason, b.created_at from blocks b join users u on u.id = actor_id order by rule"
    );
    Ok(blocks.fetch_all(db).await?)
}

/// Returns once every host has cut its connections to the destination. Asking again waits again.
pub async fn add(
    app: &App,
    admin: &User,
    ChangeBlock { rule, reason }: ChangeBlock,
) -> Result<Block> {
    authorization::require_admin(admin)?;
    let reason = parse_reason(reason.as_deref())?;
    let rule = rule.to_string();
    let mut tx = app.db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    sqlx::query!(
        "insert into blocks (rule, actor_id, reason) values ($1, $2, $3)
         on conflict (rule) do update set reason = coalesce($3, blocks.reason)",
        rule,
        admin.id.0,
        reason,
    )
    .execute(&mut *tx)
    .await?;
    let all = list(&mut *tx).await?;
    if all.len() > MAX_RULES {
        return Err(Error::invalid(format!(
            "there are {MAX_RULES} blocks. Remove some, or use wildcards"
        )));
    }
    let block = all.into_iter().find(|block| block.rule == rule);
    let block = block.ok_or_else(|| Error::internal("a new block is not listed"))?;
    let detail = reason.map_or(rule.clone(), |reason| format!("{rule}: {reason}"));
    enforce(app, tx, event::Action::new(&admin.name, "block.add", Some(detail)), "the block")
        .await?;
    Ok(block)
}

pub async fn remove(app: &App, admin: &User, rule: &Rule) -> Result<()> {
    authorization::require_admin(admin)?;
    let rule = rule.to_string();
    let mut tx = app.db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    let removed =
        sqlx::query!("delete from blocks where rule = $1", rule).execute(&mut *tx).await?;
    if removed.rows_affected() == 0 {
        return Err(ContainmentError::NoBlock { rule }.into());
    }
    enforce(
        app,
        tx,
        event::Action::new(&admin.name, "block.remove", Some(rule)),
        "the block's removal",
    )
    .await
}

async fn enforce(
    app: &App,
    mut tx: Transaction<'static, Postgres>,
    action: event::Action,
    change: &str,
) -> Result<()> {
    // Sessions at rest are locked too, so that none wakes with the blocks as they were.
    let live = sqlx::query_scalar!(
        "select s.id from sessions s join session_facts f on f.session_id = s.id
         where f.state <> 'deleted' order by s.id for no key update of s"
    );
    let live = live.fetch_all(&mut *tx).await?;
    let awake = awake(&mut tx, &live).await?;
    intent::revise_all(&mut tx, &awake, &[]).await?;
    trail::administration(&mut tx, None, action).await?;
    tx.commit().await?;
    confirmation::wait(app, &awake, Awaited::Policy, change).await
}
