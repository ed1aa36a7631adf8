//! What a copy of a folder has changed so far. A guest sends this with a copy's failure, and the
//! server and the CLI report their own copies in the same form.

use std::{fmt, path::Path};

use crate::text::quoted;

/// The server keeps only the start of a guest's complaint, and the cause comes after these names.
const MAX_NAMED: usize = 3;

#[derive(Default)]
pub struct Copied {
    count: usize,
    first: Vec<String>,
}

impl Copied {
    pub fn add(&mut self, name: &Path) {
        self.count += 1;
        if self.first.len() < MAX_NAMED {
            self.first.push(quoted(&name.to_string_lossy()));
        }
    }
}

impl fmt::Display for Copied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.first.join(", ");
        match self.count {
            0 => f.write_str("no file was changed"),
            1..=MAX_NAMED => write!(f, "the copy stopped after writing {names}"),
            count => {
                write!(f, "the copy stopped after writing {names} and {} more", count - MAX_NAMED)
            }
        }
    }
}
