//! The destinations that presets stand for. A learned preset stays as it is until an admin learns that
//! preset again.

use paddock_protocol::{
    api::{PresetRules, User},
    event,
    policy::{Preset, PresetGrant, Rule, Source},
};
use sqlx::{PgConnection, PgPool};

use crate::{
    catalog::amendment::{self, Amendment},
    error::{Error, PolicyError, Result},
};

const MAX_RULES: usize = 50;

pub async fn load(db: &mut PgConnection, preset: Preset) -> Result<PresetRules> {
    let name = preset.to_string();
    if let Some(fixed) = PresetGrant::fixed(preset) {
        return Ok(PresetRules { name, allow: Some(fixed.to), learned_at: None });
    }
    let row = sqlx::query!("select allow, learned_at from presets where name = $1", name)
        .fetch_optional(db)
        .await?;
    let (allow, learned_at) =
        row.map(|row| (serde_json::from_value(row.allow), row.learned_at)).unzip();
    Ok(PresetRules { name, allow: allow.transpose()?, learned_at })
}

pub async fn expand(db: &mut PgConnection, presets: &[Preset]) -> Result<Vec<PresetGrant>> {
    let mut grants = Vec::new();
    for preset in Preset::all().filter(|preset| presets.contains(preset)) {
        let to = load(db, preset)
            .await?
            .allow
            .ok_or_else(|| PolicyError::PresetNotLearned { preset: preset.to_string() })?;
        grants.push(PresetGrant { name: preset, to });
    }
    Ok(grants)
}

pub async fn pin(db: &PgPool, user: &User, preset: Preset, allow: &[Rule]) -> Result<Amendment> {
    if matches!(preset.source(), Source::Fixed(_)) {
        return Err(Error::invalid(format!("the preset {preset} is fixed")));
    }
    if !(1..=MAX_RULES).contains(&allow.len()) {
        return Err(Error::invalid(format!("a preset has 1 to {MAX_RULES} rules")));
    }
    let mut tx = db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    sqlx::query!(
        "insert into presets values ($1, $2) on conflict (name) do update set allow = $2, learned_at = now()",
        preset.to_string(),
        serde_json::to_value(allow)?
    )
    .execute(&mut *tx)
    .await?;
    let rules: Vec<String> = allow.iter().map(Rule::to_string).collect();
    let action = event::Action::new(
        &user.name,
        "preset.learn",
        Some(format!("{preset}: {}", rules.join(" "))),
    );
    Ok(Amendment { tx, team: None, action })
}

pub async fn forget(db: &PgPool, user: &User, preset: Preset) -> Result<Amendment> {
    let mut tx = db.begin().await?;
    amendment::lock_all_teams(&mut tx).await?;
    if sqlx::query!("delete from presets where name = $1", preset.to_string())
        .execute(&mut *tx)
        .await?
        .rows_affected()
        == 0
    {
        return Err(Error::invalid(format!(
            "the preset {preset} is fixed, or has not been learned"
        )));
    }
    let action = event::Action::new(&user.name, "preset.remove", Some(preset.to_string()));
    Ok(Amendment { tx, team: None, action })
}
