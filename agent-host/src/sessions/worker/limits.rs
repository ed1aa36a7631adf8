//! A run's limits. The host enforces them, so that they hold with the server away.

use std::time::Duration;

use paddock_protocol::{
    guest::{Reply, Request},
    host_link::Desired,
    run::{Cutoff, Supervision},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    egress::ledger::Balance,
    sessions::{host::Host, record_store::RecordStore},
    vm::Guest,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// Each signal, with the seconds that the agent gets to exit. Claude Code loses its result to
/// SIGTERM, so SIGINT comes first.
const GRACEFUL_SIGNALS: [(u8, f64); 2] = [(2, 15.0), (15, 5.0)];

pub enum Breach {
    Cutoff(Cutoff),
    /// The session must now be paused.
    Terminated,
    LedgerLost,
}

/// The counts of output and of model calls, and when either last changed. Progress outlasts changes
/// of intent.
pub type Progress = Option<((u64, u64), Instant)>;

/// The cutoff that the host's records call for: the budget is used up, or the session is a fork of
/// a run that has been cut off.
pub fn recorded_cutoff(desired: &Desired, records: &RecordStore) -> Option<Cutoff> {
    desired.spec.run.as_ref()?;
    let budget = desired.spec.spending_limit();
    if Balance::load(&records.ledger(desired))
        .is_ok_and(|balance| budget == Some(balance.exhausted))
    {
        return Some(Cutoff::OverBudget);
    }
    records.load_facts(desired.spec.fork_of?).ok()??.cutoff(desired)
}

/// `has_cutoff` says that a limit has been passed already.
pub async fn until_breach(
    desired: &Desired,
    has_cutoff: bool,
    guest: &Guest,
    host: &Host,
    last: &mut Progress,
) -> Breach {
    let records = &host.records;
    let Some(run) =
        desired.spec.run.as_ref().filter(|run| !run.is_sealed && run.deadline.is_some())
    else {
        *last = None;
        return std::future::pending().await;
    };
    if has_cutoff {
        terminate(run, guest).await;
        return Breach::Terminated;
    }
    let (progress, since) = last.get_or_insert(((0, 0), Instant::now()));
    loop {
        // A guest that does not answer counts as running, and as getting nowhere.
        let (output_bytes, is_running) =
            query_jobs(run, guest, None).await.unwrap_or((progress.0, true));
        let balance = match Balance::load(&records.ledger(desired)) {
            Err(_) if desired.spec.spending_limit().is_some() => return Breach::LedgerLost,
            balance => balance.unwrap_or_default(),
        };
        if let Some(cutoff) = recorded_cutoff(desired, records) {
            return Breach::Cutoff(cutoff);
        }
        let now = (output_bytes, balance.answered_calls);
        let awaits_answer = host.logbook(desired.session).is_some_and(|it| !it.waiting.is_empty());
        if std::mem::replace(progress, now) != now || !is_running || awaits_answer {
            *since = Instant::now();
        }
        let has_stalled =
            run.stall_seconds.is_some_and(|limit| since.elapsed().as_secs() >= limit.into());
        match (run.is_past_deadline(), is_running) {
            (true, true) => return Breach::Cutoff(Cutoff::TimedOut),
            // The agent finished in time, and the server has not come for the result yet.
            (true, false) => return Breach::Terminated,
            _ if has_stalled => return Breach::Cutoff(Cutoff::Stalled),
            _ => sleep(INTERVAL).await,
        }
    }
}

async fn terminate(run: &Supervision, guest: &Guest) {
    for (signal, seconds) in GRACEFUL_SIGNALS {
        let ended = async {
            let mut signal = Some(signal);
            while query_jobs(run, guest, signal.take())
                .await
                .is_none_or(|(_, is_running)| is_running)
            {
                sleep(INTERVAL / 4).await;
            }
        };
        if timeout(guest.deadlines.seconds(seconds), ended).await.is_ok() {
            // A connected server takes over in this time, which saves a pause and a resume.
            return sleep(2 * INTERVAL).await;
        }
    }
}

async fn query_jobs(run: &Supervision, guest: &Guest, signal: Option<u8>) -> Option<(u64, bool)> {
    let call = guest.call(|| Request::Jobs { prefix: run.jobs.clone(), signal });
    match timeout(guest.deadlines.seconds(5.0), call).await {
        Ok(Ok(Reply::Jobs { output_bytes, is_running })) => Some((output_bytes, is_running)),
        _ => None,
    }
}
