//! Holding a request until a person has answered. Each change is on the disk before anything follows from it, so
//! a restart neither forgets a question nor uses a yes twice.

mod state;

use std::{pin::pin, sync::Arc, time::Duration};

use chrono::Utc;
use paddock_protocol::{
    ApprovalId,
    approval::{Answer, Question},
    policy::{Decision, Denial, Permit, Subject, Verdict},
};
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use self::state::{State, Turn};
use super::{error::ProxyError, logbook::LogbookFile, rules::Rules};

/// Copies of a request share a question, so their number needs a limit of its own.
const MAX_HELD: usize = 64;
/// How soon a held request notices that its client has left, or that its time is up.
const INTERVAL: Duration = Duration::from_millis(500);
/// A call to a model that a pause cuts short is charged its worst case, so sleep waits this long for such a call.
const CALL_PATIENCE: Duration = Duration::from_secs(120);

pub struct Questions {
    file: LogbookFile,
    state: watch::Sender<State>,
    held: Semaphore,
}

impl Questions {
    pub fn open(file: LogbookFile, rules: &Rules) -> Self {
        let saved =
            file.load().inspect_err(|error| tracing::error!("its logbook is lost: {error:#}"));
        let state = match saved {
            Ok(logbook) => State { logbook: logbook.unwrap_or_default(), sleep_at: None },
            Err(_) => State::lost(answers(rules)),
        };
        let questions =
            Self { file, state: watch::Sender::new(state), held: Semaphore::new(MAX_HELD) };
        let _ = questions.change(|state| *state = State::resume(state.logbook.clone(), Utc::now()));
        questions.follow(rules);
        questions
    }

    /// Drops the questions that these rules, or the time, have settled.
    pub fn follow(&self, rules: &Rules) {
        let _ = self.change(|state| state.prune(&rules.spec.policy, answers(rules), Utc::now()));
    }

    /// For a request that a rule lets through. `subject` is called only if the session has answers.
    pub fn note_allowed(&self, rules: &Rules, subject: impl FnOnce() -> Subject) {
        if !answers(rules).is_empty() {
            let _ = self.change(|state| state.note_allowed(&subject().target(), answers(rules)));
        }
    }

    /// Returns once a person, or a change of policy, has decided on the subject. The question stays if the client
    /// leaves, and a yes is then for the client's retry.
    pub async fn ask(
        &self,
        mut rules: watch::Receiver<Arc<Rules>>,
        subject: Subject,
        has_left: impl Fn() -> bool,
    ) -> Result<Permit, ProxyError> {
        let _held = self.held.try_acquire().map_err(|_| {
            refusal(format!(
                "it needs a person's approval, and {MAX_HELD} requests are held already"
            ))
        })?;
        let fingerprint = serde_json::to_vec(&subject).map(Sha256::digest);
        let mut question = Question {
            id: ApprovalId::generate(),
            fingerprint: hex::encode(fingerprint.map_err(|error| refusal(error.to_string()))?),
            subject,
            rule: String::new(),
            asked_at: Utc::now(),
            expires_at: Utc::now() + rules.borrow().spec.policy.time_to_answer().0,
        };
        let mut waiting = None;
        loop {
            let current = rules.borrow_and_update().clone();
            question.rule = match current.spec.policy.decide_subject(&question.subject) {
                Decision::Ask(rule) => rule,
                decided @ (Decision::Allow(_) | Decision::Observe(_) | Decision::Deny(_)) => {
                    let decided = decided.enforce();
                    if let Some(waiting) = waiting {
                        self.change(|state| state.note_overtaken(waiting, decided.is_ok()))?;
                    }
                    return Ok(decided?);
                }
            };
            require_may_ask(&current, &question)?;
            match self.change(|state| {
                state.take_turn(&question, waiting, answers(&current), Utc::now())
            })? {
                Turn::Go(id) => {
                    let rule = Some(format!("approval {id}"));
                    return Ok(Permit { verdict: Verdict::Allowed, rule, observed: None });
                }
                Turn::Stop(reason) => return Err(refusal(reason)),
                Turn::Wait(on) => waiting = Some(on),
            }
            drop(current);
            let _ = timeout(INTERVAL, rules.changed()).await;
            if has_left() {
                let reason = "the client left while the request waited for a person's approval";
                return Err(ProxyError::Failed(reason.to_owned()));
            }
        }
    }

    /// Lets questions expire, and says when the session's run should sleep. `until_between_calls` returns once
    /// no call to a model is under way.
    pub async fn keep_time<F: Future<Output = ()>>(
        &self,
        rules: watch::Receiver<Arc<Rules>>,
        until_between_calls: impl Fn() -> F,
    ) {
        let is_due = |state: &State| state.sleep_at.is_some_and(|at| at <= Utc::now());
        let mut state = self.state.subscribe();
        while state.wait_for(|state| state.sleep_at.is_some()).await.is_ok() {
            sleep(INTERVAL).await;
            let current = rules.borrow().clone();
            self.follow(&current);
            if current.spec.run.is_some()
                && is_due(&state.borrow())
                && !state.borrow().logbook.is_sleep_due
            {
                let _ = timeout(CALL_PATIENCE, pin!(until_between_calls())).await;
                let _ = self.change(|state| state.logbook.is_sleep_due = is_due(state));
            }
        }
    }

    /// A change that cannot be saved is not made.
    fn change<T>(&self, edit: impl FnOnce(&mut State) -> T) -> Result<T, ProxyError> {
        let mut outcome = Err(ProxyError::no_room_to_record());
        self.state.send_if_modified(|state| {
            let mut edited = state.clone();
            let result = edit(&mut edited);
            if edited.logbook != state.logbook
                && let Err(error) = tokio::task::block_in_place(|| self.file.save(&edited.logbook))
            {
                tracing::error!("{error:#}");
                return false;
            }
            outcome = Ok(result);
            std::mem::replace(state, edited).sleep_at != state.sleep_at
        });
        outcome
    }
}

fn answers(rules: &Rules) -> &[Answer] {
    rules.spec.answers.as_deref().unwrap_or_default()
}

fn require_may_ask(rules: &Rules, Question { subject, rule, .. }: &Question) -> Result<(), Denial> {
    let path = subject.request.as_ref().map(|request| request.path.as_str());
    let mut calls_home = rules.spec.run.iter().flat_map(|run| &run.calls_home);
    let reason = if rules.spec.answers.is_none() {
        "it needs a person's approval, which a check, an install or a build cannot ask for"
    } else if rule.starts_with('*')
        && calls_home.any(|call| call.matches(&subject.destination, path))
    {
        "nobody is asked about an agent's calls home"
    } else {
        return Ok(());
    };
    let widening = rules.spec.policy.standing_rules(subject).into_iter().next();
    Err(Denial::Limited { reason: reason.to_owned(), widening })
}

fn refusal(reason: String) -> ProxyError {
    Denial::Limited { reason, widening: None }.into()
}
