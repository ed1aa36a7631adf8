//! What providers have counted for a session's recent calls.
//!
//! An agent sends its whole conversation with each call. A token for each byte is about four times
//! too many, so only what is new since a counted call is bounded by its bytes.

use std::collections::{HashMap, VecDeque};

use super::{
    answer::Answer,
    request::input::{Input, Part, UNBOUNDED, digest},
};

const MAX_CALLS: usize = 32;
const MAX_PARTS: usize = 8192;
const MAX_IDS: usize = 4096;
/// What a provider may add for the new parts, beyond their own bytes.
const MARGIN_TOKENS: u64 = 256;

#[derive(Default)]
pub struct History {
    calls: VecDeque<CountedCall>,
    /// The tokens that the id of an answer, or of one of its items, brings into a later call.
    stored: VecDeque<(u64, u64)>,
    /// The largest surcharge that a provider has applied unasked, by an account's own settings.
    unasked_factor: f64,
}

struct CountedCall {
    id: Option<u64>,
    scope: u64,
    turns: Vec<u64>,
    context: Vec<u64>,
    may_omit: bool,
    tokens: u64,
}

impl History {
    /// The most tokens that the input can come to. [`UNBOUNDED`] or more if that is not known.
    pub fn bound(&self, input: &Input) -> u64 {
        if input.is_open_ended {
            return UNBOUNDED;
        }
        let stored: HashMap<u64, u64> = self.stored.iter().copied().collect();
        let of_id = |id: &u64| stored.get(id).copied().unwrap_or(UNBOUNDED);
        let tokens = |part: &Part| {
            part.stored_items.iter().map(of_id).fold(part.tokens, u64::saturating_add)
        };
        let beyond = |parts: &[Part], counted: &[u64], is_reasoning_counted: bool| {
            let mut copies: HashMap<u64, usize> = HashMap::new();
            counted.iter().for_each(|digest| *copies.entry(*digest).or_default() += 1);
            let is_new = |part: &&Part| match copies.get_mut(&part.digest) {
                Some(left @ 1..) => {
                    *left -= 1;
                    part.has_reasoning && !is_reasoning_counted
                }
                _ => true,
            };
            parts.iter().filter(is_new).map(tokens).fold(0, u64::saturating_add)
        };
        let mut comparable = self.calls.iter().filter(|call| call.scope == input.scope);
        let all_turns = beyond(&input.turns, &[], true);
        let all_context = beyond(&input.context, &[], true).saturating_add(input.overhead);
        let new_context = |call: &CountedCall| {
            beyond(&input.context, &call.context, true).saturating_add(MARGIN_TOKENS)
        };
        if let Some(previous) = input.previous {
            let carried = of_id(&previous);
            // Another model may need more tokens for the same conversation.
            let rest = comparable
                .find(|call| call.id == Some(previous))
                .map_or(all_context.saturating_add(carried), new_context);
            return carried.saturating_add(all_turns).saturating_add(rest);
        }
        let from_count = |call: &CountedCall| {
            // What a provider has left out comes back only if the conversation is rewritten.
            let is_extended = call.is_extended_by(input);
            let new_turns = (is_extended || !call.may_omit)
                .then(|| beyond(&input.turns, &call.turns, is_extended))?;
            Some(call.tokens.saturating_add(new_turns).saturating_add(new_context(call)))
        };
        comparable.filter_map(from_count).fold(all_turns.saturating_add(all_context), u64::min)
    }

    pub fn unasked_factor(&self) -> f64 {
        self.unasked_factor.max(1.0)
    }

    pub fn note_surcharge(&mut self, factor: f64) {
        self.unasked_factor = self.unasked_factor.max(factor);
    }

    /// Takes an answer whose counts are whole.
    pub fn remember(&mut self, input: &Input, answer: &Answer) {
        let Some(counted) = answer.usage.of_single_pass().filter(|it| it.all_input() > 0) else {
            return;
        };
        let id = answer.id.as_ref().map(digest);
        self.stored.extend(id.map(|id| (id, counted.all_input().saturating_add(counted.output))));
        self.stored.extend(answer.item_ids.iter().map(|item| (digest(item), counted.output)));
        self.stored.drain(..self.stored.len().saturating_sub(MAX_IDS));
        if input.is_open_ended || input.turns.len() + input.context.len() > MAX_PARTS {
            return;
        }
        // A conversation keeps only its last two calls, and so pushes out no other conversation.
        // The call before the last is needed when the last was a side question.
        let is_ancestor =
            |call: &CountedCall| call.scope == input.scope && call.is_extended_by(input);
        let parent = self.calls.iter().rposition(is_ancestor).and_then(|at| self.calls.remove(at));
        self.calls.retain(|call| !is_ancestor(call));
        self.calls.extend(parent);
        let digests = |parts: &[Part]| parts.iter().map(|part| part.digest).collect();
        self.calls.push_back(CountedCall {
            id,
            scope: input.scope,
            turns: digests(&input.turns),
            context: digests(&input.context),
            may_omit: input.may_omit,
            tokens: counted.all_input(),
        });
        self.calls.drain(..self.calls.len().saturating_sub(MAX_CALLS));
    }
}

impl CountedCall {
    fn is_extended_by(&self, input: &Input) -> bool {
        input.turns.iter().map(|turn| &turn.digest).take(self.turns.len()).eq(&self.turns)
    }
}
