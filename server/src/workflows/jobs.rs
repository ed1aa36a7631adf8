//! Every background job. To add one, write an async function that does one round, and add a line here.
//! The job then shows in `paddock doctor` and in the metrics.

use std::{sync::Arc, time::Duration};

use paddock_protocol::TeamId;

use super::{
    approvals, archiving,
    builds::{environments, lifecycle},
    deletion_by_age, departures, garbage, gauges, key_rotation, pools, release, renewal,
    runs::{dependencies::cache, driver, purge, queue},
    schedules, timers, uploads,
};
use crate::{
    identity::{expiry::ExpiryWatch, key_use},
    platform::{
        app::App,
        changes::Change,
        leases,
        runner::{Job, Runner, failures},
    },
    sessions::{shares, snapshots::packs, store::usage},
    trail::{
        checkpoints, recordings, refusals, retention, sinks,
        webhooks::{self, delivery},
    },
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// The time limit for a job that waits for the object store, which fails slowly.
const STORE_LIMIT: Duration = Duration::from_secs(3600);
/// The time limit for moving one snapshot, which may be hundreds of gigabytes.
const TRANSFER_LIMIT: Option<Duration> = Some(Duration::from_secs(12 * 3600));
const TRANSFERS_AT_ONCE: usize = 4;

pub fn start(app: Arc<App>) -> Runner {
    let mut runner = Runner::new(app);
    start_server_jobs(&mut runner);
    start_session_jobs(&mut runner);
    start_run_jobs(&mut runner);
    start_snapshot_jobs(&mut runner);
    start_trail_jobs(&mut runner);
    runner
}

fn start_server_jobs(runner: &mut Runner) {
    runner.start(Job::new("lease renewal").every(leases::RENEWAL_PERIOD), |round| async move {
        round.app.leases.renew().await
    });
    runner.start(Job::new("server heartbeat"), |round| async move {
        key_rotation::announce_key(&round.app).await
    });
    runner.start(Job::new("old failures and leases").every(HOUR), |round| async move {
        failures::prune(&round.app.db).await?;
        round.app.leases.prune().await
    });
    runner.start(Job::new("uses of removed keys").every(HOUR), |round| async move {
        key_use::prune(&round.app.db).await
    });
    let expiries = Arc::<ExpiryWatch>::default();
    runner.start(Job::new("expired keys").every(10 * SECOND), move |round| {
        let expiries = expiries.clone();
        async move { expiries.look(&round.app).await }
    });
    // Prometheus has the gauges measured as it asks for them.
    if paddock_telemetry::trace::is_exported("METRICS") {
        runner.start(Job::new("metrics"), |round| async move { gauges::measure(&round.app).await });
    }
}

fn start_session_jobs(runner: &mut Runner) {
    runner.start(Job::new("expiry"), timers::expire_due);
    runner.start(Job::new("checkpoints"), timers::checkpoint);
    let on_answers = |change| change == Change::Approvals;
    runner.start(
        Job::unhurried("unanswered approvals").woken_by(on_answers),
        approvals::settle_overtaken,
    );
    runner.start(
        Job::unhurried("waking after an answer").woken_by(on_answers),
        approvals::wake_answered,
    );
    runner.start(Job::new("old approvals").every(HOUR), |round| async move {
        crate::sessions::approvals::store::prune(&round.app.db).await
    });
    runner.start(
        Job::new(renewal::JOB)
            .woken_by(|change| change == Change::Tokens)
            .with_tasks(64, Some(MINUTE)),
        renewal::renew_due,
    );
    runner.start(Job::unhurried("departures"), departures::catch_up);
    runner.start(
        Job::unhurried("waking after quarantine").within(10 * MINUTE),
        release::wake_released,
    );
    runner.start(Job::unhurried("usage totals"), |round| async move {
        usage::merge(&round.app.db).await
    });
    runner.start(Job::unhurried("warm pools").with_tasks(64, Some(5 * MINUTE)), pools::fill_all);
    runner.start(Job::unhurried("warm pools' cleanup"), pools::discard_orphans);
    runner.start(
        Job::unhurried("abandoned builds").with_tasks(16, Some(MINUTE)),
        lifecycle::fail_abandoned,
    );
    runner.start(Job::new("unused environments").every(HOUR), environments::remove_unused);
    runner
        .start(Job::new("unused uploads").every(HOUR).within(STORE_LIMIT), uploads::remove_unused);
    runner.start(
        Job::new("retention of sessions").every(HOUR).within(10 * MINUTE),
        deletion_by_age::delete_old_sessions,
    );
    runner.start(
        Job::new("retention of snapshots").every(HOUR).within(10 * MINUTE),
        deletion_by_age::delete_old_snapshots,
    );
}

fn start_run_jobs(runner: &mut Runner) {
    let on_runs = |change| matches!(change, Change::Run(_));
    // Each run has a deadline of its own, and hosts have room for far fewer runs than this limit of tasks.
    runner.start(
        Job::new(driver::JOB).woken_by(on_runs).with_tasks(100_000, None),
        driver::drive_all,
    );
    runner.start(Job::new("queue of runs").woken_by(on_runs).within(5 * MINUTE), queue::admit);
    runner.start(Job::new("schedules").within(5 * MINUTE), schedules::firing::fire_due);
    runner.start(Job::unhurried("shares of monthly caps"), |round| async move {
        let db = &round.app.db;
        let subject = |team: &TeamId| format!("team {team}");
        round.each(shares::teams(db).await?, subject, |team| shares::rebalance(db, team)).await
    });
    runner.start(Job::unhurried("cached installs"), cache::evict);
    runner.start(Job::unhurried("late runs"), queue::end_late);
    runner
        .start(Job::new("run retention").every(10 * MINUTE).within(STORE_LIMIT), purge::purge_old);
    let on_deliveries = |change| change == Change::Deliveries;
    runner.start(
        Job::unhurried(webhooks::JOB).woken_by(on_deliveries).with_tasks(1024, Some(MINUTE)),
        delivery::deliver_all,
    );
}

fn start_snapshot_jobs(runner: &mut Runner) {
    let transfers =
        |name| Job::unhurried(name).every(SECOND).with_tasks(TRANSFERS_AT_ONCE, TRANSFER_LIMIT);
    runner.start(transfers("archiving and draining"), archiving::archive_due);
    runner.start(transfers("uploading snapshots"), archiving::upload_snapshots);
    runner
        .start(Job::unhurried("waking archived sessions").every(SECOND), archiving::wake_archived);
    let on_intents = |change| matches!(change, Change::Intent { .. });
    runner.start(
        Job::unhurried("bringing snapshots to hosts")
            .woken_by(on_intents)
            .with_tasks(256, TRANSFER_LIMIT),
        packs::import_needed,
    );

    runner.start(Job::unhurried("unneeded snapshots"), garbage::discard_snapshots);
    // Not all garbage is announced: a layer becomes garbage when the last session that waited for the layer
    // starts.
    let removals = |name| {
        Job::unhurried(name)
            .woken_by(|change| change == Change::Garbage)
            .with_tasks(64, Some(10 * MINUTE))
    };
    runner.start(removals("removing snapshots from hosts"), garbage::remove_copies);
    runner.start(removals("removing volumes from hosts"), garbage::remove_volumes);
    runner.start(removals("removing snapshots from the object store"), packs::prune);
}

fn start_trail_jobs(runner: &mut Runner) {
    runner.start(Job::unhurried("trail signing"), |round| async move {
        checkpoints::sign_heads(&round.app).await
    });
    runner.start(
        Job::unhurried(sinks::JOB).with_tasks(8, Some(5 * MINUTE)),
        sinks::delivery::send_all,
    );
    runner.start(Job::new("skipped refusals").every(MINUTE), |round| async move {
        refusals::record_skipped(&round.app).await
    });
    runner.start(Job::new("recordings").within(STORE_LIMIT), recordings::seal_finished);
    runner.start(Job::new("trail partitions").every(HOUR), |round| async move {
        retention::make_partitions(&round.app.db).await
    });
    runner.start(Job::new(retention::JOB).every(HOUR).within(STORE_LIMIT), |round| async move {
        retention::prune(&round.app).await
    });
}
