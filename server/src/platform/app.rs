//! What every request and every background job shares.

use sqlx::PgPool;

use super::{
    changes::Changes, config::Config, job_health::JobBoard, keys::Keys, leases::Leases,
    links::Links, metrics::Metrics, objects::Objects, peers::RateLimit,
    refusal_limit::RefusalLimit, vault::Vault,
};

pub struct App {
    /// Identifies this server process.
    pub id: uuid::Uuid,
    pub config: Config,
    pub db: PgPool,
    pub keys: Keys,
    pub changes: Changes,
    pub leases: Leases,
    pub jobs: JobBoard,
    pub links: Links,
    pub objects: Objects,
    pub vault: Vault,
    pub metrics: Metrics,
    pub sign_ins: RateLimit,
    pub refusals: RefusalLimit,
}
