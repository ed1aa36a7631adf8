//! Whole budgets, spent by generated conversations with a provider that bills as much as it may.

use proptest::{collection::vec, prelude::*};

use super::*;

/// What the provider makes of one call.
#[derive(Clone, Copy, Debug)]
enum Fate {
    Cached,
    /// The cache has lost the conversation, and the answer is as long as it may be.
    Dearest,
    Overloaded,
    CutByGuest,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    bytes: usize,
    bytes_per_token: usize,
    fate: Fate,
    /// The call is still under way when the next is made.
    overlaps: bool,
}

struct InFlight {
    terms: Terms,
    reservation: u64,
    input: u64,
    limit: u64,
    fate: Fate,
}

#[derive(Default)]
struct Run {
    budget: u64,
    charged: u64,
    /// What the provider has billed, by its own sums, in tenths of a millionth of a dollar.
    billed: u64,
    has_cut: bool,
    history: History,
    in_flight: Vec<InFlight>,
    messages: Vec<Value>,
    tokens: u64,
}

impl Run {
    /// Returns false once the budget is used up.
    fn call(&mut self, turn: Turn, endpoint: &Endpoint) -> bool {
        self.messages.push(json!({"role": "user", "content": "a".repeat(turn.bytes)}));
        self.tokens += (turn.bytes / turn.bytes_per_token) as u64 + 5;
        let body = json!({"model": MODEL, "messages": self.messages}).to_string();
        let terms = try_read(endpoint.clone(), &body).unwrap();
        let (reservation, cuts) = loop {
            let left = self.budget - self.charged;
            let free = left - self.in_flight.iter().map(|call| call.reservation).sum::<u64>();
            match estimate(&terms, &self.history).fit(Funds { budget: self.budget, left, free }) {
                Ok(granted) => break granted,
                Err(_) if self.in_flight.is_empty() => return false,
                Err(_) => self.settle(),
            }
        };
        let sent = terms.rewrite(body.as_bytes(), cuts).unwrap().unwrap_or(body);
        let sent: Value = serde_json::from_str(&sent).unwrap();
        let places = [
            "/max_tokens",
            "/max_output_tokens",
            "/generationConfig/maxOutputTokens",
            "/inferenceConfig/maxTokens",
        ];
        let limit =
            places.iter().find_map(|place| sent.pointer(place)?.as_u64()).unwrap_or(128_000);
        self.in_flight.push(InFlight {
            terms,
            reservation,
            input: self.tokens,
            limit,
            fate: turn.fate,
        });
        if !turn.overlaps {
            self.settle();
        }
        true
    }

    fn settle(&mut self) {
        for InFlight { terms, reservation, input, limit, fate } in
            std::mem::take(&mut self.in_flight)
        {
            let (read, written, output) = match fate {
                Fate::Cached => (input, 0, limit.min(2000)),
                Fate::Dearest | Fate::CutByGuest => (0, input, limit),
                Fate::Overloaded => (0, input, 0),
            };
            self.billed += read * 2 + written * 50 + output * 200;
            let usage =
                json!({"cache_read_input_tokens": read, "cache_creation_input_tokens": written});
            let mut messages = vec![json!({"message": {"usage": usage}})];
            match fate {
                Fate::Cached | Fate::Dearest => {
                    messages.push(json!({"usage": {"output_tokens": output}}))
                }
                Fate::Overloaded => messages.push(json!({"error": {"type": "overloaded_error"}})),
                Fate::CutByGuest => self.has_cut = true,
            }
            let answer = receive(200, EVENTS, &events(&messages), Ending::Cut);
            if answer.is_counted {
                self.history.remember(&terms.input, &answer);
            }
            self.charged += bill(&answer, Ending::Cut, reservation).cost.unwrap();
        }
    }
}

fn turns(max_bytes: usize) -> impl Strategy<Value = Vec<Turn>> {
    let fate = prop_oneof![
        20 => Just(Fate::Cached),
        1 => Just(Fate::Dearest),
        2 => Just(Fate::Overloaded),
        1 => Just(Fate::CutByGuest),
    ];
    let turn = (0..max_bytes, 1..5usize, fate, prop::bool::weighted(0.2)).prop_map(
        |(bytes, bytes_per_token, fate, overlaps)| Turn { bytes, bytes_per_token, fate, overlaps },
    );
    vec(turn, 1..12)
}

fn endpoints() -> impl Strategy<Value = Endpoint> {
    prop::sample::select(vec![Endpoint::Messages, Endpoint::Responses, CHAT, gemini(), converse()])
}

/// Starts with a prompt of `first_bytes`, and repeats `turns` until the budget is used up.
fn spend(budget: u64, first_bytes: usize, turns: &[Turn], endpoint: &Endpoint) -> Run {
    let mut run = Run { budget, ..Run::default() };
    let first =
        Turn { bytes: first_bytes, bytes_per_token: 4, fate: Fate::Cached, overlaps: false };
    let mut script = [first].into_iter().chain(turns.iter().copied().cycle());
    while script.next().is_some_and(|turn| run.call(turn, endpoint)) {}
    run
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::seeded() })]

    #[test]
    fn no_conversation_passes_its_budget_and_its_cost_is_the_providers(
        budget in 1000..3 * DOLLAR,
        first_bytes in 0..100_000usize,
        turns in turns(20_000),
        endpoint in endpoints(),
    ) {
        let run = spend(budget, first_bytes, &turns, &endpoint);
        prop_assert!(run.billed / 10 <= run.charged && run.charged <= budget);
        prop_assert!(run.has_cut || run.charged * 10 <= run.billed + run.billed / 100);
    }

    /// The conversation is sized so that writing it to the cache costs up to 7% of the budget.
    #[test]
    fn nine_tenths_of_a_budget_can_be_spent(
        budget in DOLLAR / 2..3 * DOLLAR,
        turns in turns(60),
        endpoint in endpoints(),
    ) {
        let run = spend(budget, budget as usize / 20, &turns, &endpoint);
        prop_assert!((budget / 10 * 9..=budget).contains(&run.charged), "{}", run.charged);
    }
}
