//! What becomes of one session's questions. Everything here is pure. [`paddock_protocol::approval`] has the diagram.

use chrono::{DateTime, TimeDelta, Utc};
use paddock_protocol::{
    ApprovalId,
    approval::{Answer, Delivery, Logbook, MAX_WAITING, Question, Ruling, UNANSWERED},
    policy::{Decision, Policy},
};

/// How long a run stays awake after it has asked. A person who is at hand answers in this time.
const PATIENCE: TimeDelta = TimeDelta::seconds(30);
/// How long a run stays awake after an answer or a wake, while other questions still wait. The run's agent acts
/// on the answer in this time.
const GRACE: TimeDelta = TimeDelta::minutes(2);
/// Far more than the server sends answers, so that no yes outlasts the record of its use.
const REMEMBERED_DELIVERIES: usize = 1024;

#[derive(Clone, Default, PartialEq)]
pub struct State {
    pub logbook: Logbook,
    /// When the run is to sleep. `None` while no question waits.
    pub sleep_at: Option<DateTime<Utc>>,
}

#[derive(Debug, PartialEq)]
pub enum Turn {
    Go(ApprovalId),
    Wait(Waiting),
    /// Holds what the guest is told.
    Stop(String),
}

/// The question that a request waits on, which an earlier copy of the request may have asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waiting {
    id: ApprovalId,
    expires_at: DateTime<Utc>,
}

impl State {
    /// For a VM that has just started, or an egress process that has.
    pub fn resume(logbook: Logbook, now: DateTime<Utc>) -> Self {
        let sleep_at = (!logbook.waiting.is_empty()).then_some(now + GRACE);
        Self { logbook: Logbook { is_sleep_due: false, ..logbook }, sleep_at }
    }

    /// With no record of which answers have been used, every one may have been.
    pub fn lost(answers: &[Answer]) -> Self {
        let mut state = Self::default();
        answers.iter().for_each(|answer| state.deliver(answer.id, true));
        state
    }

    /// Says what a request does now. `question` is what the request would ask, and `waiting` is from its last turn.
    pub fn take_turn(
        &mut self,
        question: &Question,
        waiting: Option<Waiting>,
        answers: &[Answer],
        now: DateTime<Utc>,
    ) -> Turn {
        let is_for_it = |answer: &&Answer| {
            answer.fingerprint == question.fingerprint && self.stands(answer, now)
        };
        if let Some(Answer { id, ruling, .. }) = answers.iter().find(is_for_it) {
            self.deliver(*id, *ruling == Ruling::Yes);
            return match ruling {
                Ruling::No(reason) => Turn::Stop(reason.clone()),
                Ruling::Yes | Ruling::Withdrawn => Turn::Go(*id),
            };
        }
        match waiting {
            Some(Waiting { id, expires_at }) if expires_at <= now => {
                self.deliver(id, false);
                Turn::Stop(UNANSWERED.to_owned())
            }
            Some(waiting) if self.logbook.waiting.iter().any(|it| it.id == waiting.id) => Turn::Wait(waiting),
            Some(Waiting { id, .. }) if self.went_through(id) => Turn::Stop(
                "a person approved it once, and another copy of it has been sent. Do not send it again".to_owned(),
            ),
            Some(_) => Turn::Stop("its request for approval was withdrawn".to_owned()),
            None => self.ask(question, now),
        }
    }

    fn ask(&mut self, question: &Question, now: DateTime<Utc>) -> Turn {
        let waiting = &mut self.logbook.waiting;
        let earlier = waiting.iter().find(|it| it.fingerprint == question.fingerprint);
        if let Some(&Question { id, expires_at, .. }) = earlier {
            return Turn::Wait(Waiting { id, expires_at });
        } else if waiting.len() >= MAX_WAITING {
            return Turn::Stop(format!(
                "it needs a person's approval, and {MAX_WAITING} other requests are waiting for one. \
                 Try again once those have been answered"
            ));
        }
        waiting.push(question.clone());
        self.sleep_at.get_or_insert(now + PATIENCE);
        Turn::Wait(Waiting { id: question.id, expires_at: question.expires_at })
    }

    /// Takes note that a rule has let a request through, which may be the retry of a request that had asked.
    pub fn note_allowed(&mut self, target: &str, answers: &[Answer]) {
        let is_for_it = |answer: &&Answer| {
            answer.ruling == Ruling::Yes && answer.target == target && !self.went_through(answer.id)
        };
        if let Some(answer) = answers.iter().find(is_for_it) {
            self.deliver(answer.id, true);
        }
    }

    /// Takes note that a change of policy has decided on a request while it waited.
    pub fn note_overtaken(&mut self, waiting: Waiting, went_through: bool) {
        self.deliver(waiting.id, went_through);
    }

    /// Drops the questions that have an answer, have expired, or are no longer for a person to decide.
    pub fn prune(&mut self, policy: &Policy, answers: &[Answer], now: DateTime<Utc>) {
        let mut waiting = std::mem::take(&mut self.logbook.waiting);
        let before = waiting.len();
        waiting.retain(|question| {
            let settles = |answer: &Answer| {
                answer.id == question.id
                    || (answer.fingerprint == question.fingerprint && self.stands(answer, now))
            };
            now < question.expires_at
                && !answers.iter().any(settles)
                && matches!(policy.decide_subject(&question.subject), Decision::Ask(_))
        });
        if waiting.len() < before {
            self.logbook.is_sleep_due = false;
            self.sleep_at = (!waiting.is_empty()).then_some(now + GRACE);
        }
        self.logbook.waiting = waiting;
    }

    /// Whether the answer decides on the next request with its fingerprint.
    fn stands(&self, answer: &Answer, now: DateTime<Utc>) -> bool {
        now < answer.until
            && match answer.ruling {
                Ruling::Yes => !self.went_through(answer.id),
                Ruling::No(_) => true,
                Ruling::Withdrawn => false,
            }
    }

    fn went_through(&self, id: ApprovalId) -> bool {
        self.logbook.deliveries.contains(&Delivery { id, went_through: true })
    }

    fn deliver(&mut self, id: ApprovalId, went_through: bool) {
        let deliveries = &mut self.logbook.deliveries;
        let delivery = Delivery { id, went_through };
        if !deliveries.contains(&delivery) {
            deliveries.push(delivery);
            deliveries.drain(..deliveries.len().saturating_sub(REMEMBERED_DELIVERIES));
        }
    }
}

#[cfg(test)]
mod tests {
    use paddock_protocol::policy::Subject;

    use super::*;

    const NOW: DateTime<Utc> = DateTime::UNIX_EPOCH;
    const HOUR: TimeDelta = TimeDelta::hours(1);

    fn question(fingerprint: &str) -> Question {
        Question {
            id: ApprovalId::generate(),
            fingerprint: fingerprint.to_owned(),
            subject: Subject::connection(&"a.test".parse().unwrap(), 443),
            rule: "*".to_owned(),
            asked_at: NOW,
            expires_at: NOW + HOUR,
        }
    }

    fn answer(question: &Question, ruling: Ruling) -> Answer {
        let Question { id, fingerprint, subject, .. } = question.clone();
        Answer { id, fingerprint, target: subject.target(), ruling, until: NOW + HOUR }
    }

    fn asking() -> Policy {
        Policy { ask: vec!["*".parse().unwrap()], ..Policy::default() }
    }

    fn wait(state: &mut State, question: &Question, answers: &[Answer]) -> Waiting {
        match state.take_turn(question, None, answers, NOW) {
            Turn::Wait(waiting) => waiting,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn copies_of_a_request_are_one_question_and_a_yes_sends_one_of_them() {
        let mut state = State::default();
        let first = question("a");
        let waiting = wait(&mut state, &first, &[]);
        assert_eq!(wait(&mut state, &question("a"), &[]), waiting);
        let yes = [answer(&first, Ruling::Yes)];
        state.prune(&asking(), &yes, NOW);
        assert_eq!(state.sleep_at, None);
        wait(&mut state, &question("b"), &yes);
        assert_eq!(state.take_turn(&first, Some(waiting), &yes, NOW), Turn::Go(first.id));
        let twin = state.take_turn(&first, Some(waiting), &yes, NOW);
        assert!(matches!(twin, Turn::Stop(why) if why.contains("once")));

        let mut restarted = State::resume(state.logbook, NOW);
        assert_ne!(wait(&mut restarted, &question("a"), &yes), waiting);
        restarted.prune(&asking(), &yes, NOW);
        assert_eq!(restarted.logbook.waiting.len(), 2, "a used yes settles no new question");
        wait(&mut State::lost(&yes), &first, &yes);
    }

    #[test]
    fn a_no_stands_for_a_while_and_a_withdrawal_grants_nothing() {
        let mut state = State::default();
        let asked = question("a");
        let no = [answer(&asked, Ruling::No("no".to_owned()))];
        for _ in 0..2 {
            assert_eq!(
                state.take_turn(&question("a"), None, &no, NOW),
                Turn::Stop("no".to_owned())
            );
        }
        assert!(matches!(state.take_turn(&question("a"), None, &no, NOW + HOUR), Turn::Wait(_)));

        let mut state = State::default();
        let waiting = wait(&mut state, &asked, &[]);
        let withdrawn = [answer(&asked, Ruling::Withdrawn)];
        state.prune(&asking(), &withdrawn, NOW);
        assert!(matches!(state.take_turn(&asked, Some(waiting), &withdrawn, NOW), Turn::Stop(_)));
    }

    #[test]
    fn questions_are_limited_and_expire_with_no_server() {
        let mut state = State::default();
        let waiting = wait(&mut state, &question("0"), &[]);
        (1..MAX_WAITING)
            .for_each(|number| _ = wait(&mut state, &question(&number.to_string()), &[]));
        assert!(matches!(state.take_turn(&question("more"), None, &[], NOW), Turn::Stop(_)));
        assert_eq!(state.sleep_at, Some(NOW + PATIENCE));
        state.prune(&asking(), &[], NOW + HOUR);
        assert_eq!(state.logbook.waiting, []);
        let turn = state.take_turn(&question("0"), Some(waiting), &[], NOW + HOUR);
        assert_eq!(turn, Turn::Stop(UNANSWERED.to_owned()));
    }
}
