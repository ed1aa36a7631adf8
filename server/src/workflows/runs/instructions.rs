//! What an agent is told while it works. Everything here is pure.
//!
//! No agent reads input once it has its prompt, and each can resume its conversation. So an instruction interrupts
//! the agent, and is the prompt of the next launch.
//!
//! ```text
//! tell ─> pending ─ the agent is launched again ─> delivered ─ its model answers ─> in the conversation
//! ```

use paddock_protocol::ApprovalId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Instructions {
    /// All of one attempt's, in order.
    pub all: Vec<Instruction>,
    /// How many have been in a launch's prompt.
    delivered: usize,
    /// How many are known to be in the agent's conversation. Some agents drop a prompt that got no answer.
    answered: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    FromPerson(String),
    /// Holds what is nearly used up.
    WrapUp(String),
    /// What became of a request that needed approval, which the agent has not found out by itself.
    Answer {
        id: ApprovalId,
        text: String,
    },
}

impl Instruction {
    pub fn is_from_person(&self) -> bool {
        matches!(self, Self::FromPerson(_))
    }
}

impl Instructions {
    pub fn pending(&self) -> &[Instruction] {
        &self.all[self.delivered..]
    }

    pub fn has_answer(&self, approval: ApprovalId) -> bool {
        self.all.iter().any(|it| matches!(it, Instruction::Answer { id, .. } if *id == approval))
    }

    /// Adds an answer, or words it anew if it is still pending.
    pub fn set_answer(&mut self, id: ApprovalId, text: String) {
        match self
            .all
            .iter()
            .position(|it| matches!(it, Instruction::Answer { id: known, .. } if *known == id))
        {
            None => self.all.push(Instruction::Answer { id, text }),
            Some(index) if index >= self.delivered => {
                self.all[index] = Instruction::Answer { id, text }
            }
            Some(_) => {}
        }
    }

    /// What the present launch is told.
    pub fn for_launch(&self) -> &[Instruction] {
        &self.all[self.answered..self.delivered]
    }

    /// Called between two launches. `is_remembered` says that the conversation holds the last launch's prompt.
    pub fn advance(&mut self, is_remembered: bool) {
        if is_remembered {
            self.answered = self.delivered;
        }
        self.delivered = self.all.len();
    }

    pub fn given_by_people(&self) -> impl Iterator<Item = &String> {
        self.all.iter().filter_map(|instruction| match instruction {
            Instruction::FromPerson(text) => Some(text),
            Instruction::WrapUp(_) | Instruction::Answer { .. } => None,
        })
    }
}
