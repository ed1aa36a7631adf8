//! How an agent's main model is doing. Everything here is pure.
//!
//! Agents also make side calls to a small model, for a title or to choose a model. A side call that works says
//! nothing of the main model, and an agent can do without a side call that fails.

use chrono::{DateTime, Utc};
use paddock_protocol::run::model_names::plainest;

use super::calls::{Call, Failure};

/// An agent that has had this many answers from other models is doing its work with those models.
const WORKING_CALLS: usize = 2;

#[derive(Debug, Default)]
pub struct MainModel {
    /// The calls are to the model that the run names. Otherwise the model of the latest call is a guess.
    pub is_named: bool,
    /// When an answer first began.
    pub worked_at: Option<DateTime<Utc>>,
    /// An answer began, and did not fail on the way. The conversation then holds the agent's prompt.
    pub has_answered: bool,
    /// Why the latest call failed, and since when every call has.
    pub failing: Option<(Failure, DateTime<Utc>)>,
    /// Whichever model is the main one, the agent has been at work.
    pub has_worked_with_any: bool,
}

impl MainModel {
    /// `named` may be an alias such as `opus`, or have a provider before it.
    pub fn of(calls: &[Call], named: Option<&str>) -> Self {
        let is_named = |call: &Call| {
            call.model.as_deref().zip(named).is_some_and(|(model, named)| is_name_of(named, model))
        };
        // An agent may have fallen back on another model. That does not excuse a refusal.
        let is_refused = |call: &Call| call.failure().is_some_and(|it| !it.is_transient);
        let last_named = calls.iter().rposition(is_named).filter(|&last| {
            is_refused(&calls[last]) || count_working(&calls[last + 1..]) < WORKING_CALLS
        });
        let model = match last_named {
            Some(last) => calls[last].model.as_ref(),
            None => calls.last().and_then(|call| call.model.as_ref()),
        };
        let is_main =
            |call: &&Call| call.model.as_ref().zip(model).is_none_or(|(its, main)| its == main);
        let main = Vec::from_iter(calls.iter().filter(is_main).cloned());

        let failures = main.iter().rev().map_while(|call| Some((call.failure()?, call.time)));
        let failures = Vec::from_iter(failures);
        let broken = main.iter().filter_map(Call::failure).filter(|it| it.is_in_stream).count();
        Self {
            is_named: last_named.is_some(),
            worked_at: main.iter().find(|call| call.failure().is_none()).map(|call| call.time),
            has_answered: count_working(&main) > broken,
            failing: failures
                .first()
                .zip(failures.last())
                .map(|((latest, _), (_, since))| ((*latest).clone(), *since)),
            has_worked_with_any: last_named.is_none() && count_working(calls) >= WORKING_CALLS,
        }
    }

    /// Why the provider is taken to be out, if the latest call failed for a reason that may pass.
    pub fn outage(&self) -> Option<&str> {
        let (failure, _) = self.failing.as_ref()?;
        failure.is_transient.then_some(failure.why.as_str())
    }
}

fn count_working(calls: &[Call]) -> usize {
    calls.iter().filter(|call| call.is_request && call.failure().is_none()).count()
}

/// A family's name stands for each model of that family. A full name stands for no longer name, since
/// `gemini-3.5-flash-lite` is not `gemini-3.5-flash`.
fn is_name_of(named: &str, model: &str) -> bool {
    let bare = |name: &str| {
        let name = name.rsplit('/').next().unwrap_or(name);
        plainest(name.split('[').next().unwrap_or(name)).name
    };
    let named = bare(named);
    let model = bare(model);
    named == model || (model.split('-').any(|word| word == named) && !model.ends_with("-lite"))
}

#[cfg(test)]
mod tests {
    use super::{super::calls::CallResult, *};

    /// Each word is a model, with `!` after a model that was out, and `!!` after one that was refused.
    fn assess(script: &str, named: Option<&str>) -> MainModel {
        let call = |word: &str| {
            let failure = Failure {
                why: word.to_owned(),
                is_transient: !word.ends_with("!!"),
                is_in_stream: false,
            };
            let result =
                if word.ends_with('!') { CallResult::Failed(failure) } else { CallResult::Worked };
            let model = Some(word.trim_end_matches('!').to_owned());
            Call { time: DateTime::UNIX_EPOCH, model, result, is_request: true }
        };
        MainModel::of(&Vec::from_iter(script.split(' ').map(call)), named)
    }

    #[test]
    fn a_side_call_neither_hides_nor_causes_a_failure() {
        for (script, named) in
            [("small big!", None), ("small big!", Some("big")), ("big! small", Some("big"))]
        {
            let main = assess(script, named);
            assert_eq!((main.outage(), main.worked_at), (Some("big!"), None), "{script}");
        }
        for (script, named) in [("small! big", None), ("big small!", Some("big"))] {
            let main = assess(script, named);
            assert!(main.has_answered && main.failing.is_none(), "{script}");
        }
    }

    #[test]
    fn a_model_that_the_agent_has_fallen_back_on_is_its_main_model_unless_the_named_one_is_refused()
    {
        let main = assess("big! other other", Some("big"));
        assert!(main.has_answered && main.failing.is_none() && !main.is_named);
        let refused = assess("big!! other other", Some("big"));
        assert!(refused.failing.is_some() && refused.worked_at.is_none());
    }

    #[test]
    fn a_model_is_known_by_its_alias_and_with_its_provider() {
        for named in ["opus", "opus[1m]", "Claude-Opus-5-5", "openrouter/anthropic/claude-opus-5.5"]
        {
            assert!(is_name_of(named, "claude-opus-5-5"), "{named}");
            assert!(!is_name_of(named, "claude-haiku-5-5"), "{named}");
        }
        for named in ["flash", "gemini-3.5-flash"] {
            assert!(!is_name_of(named, "gemini-3.5-flash-lite"), "{named}");
        }
    }
}
