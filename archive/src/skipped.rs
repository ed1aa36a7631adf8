//! The sockets, FIFOs and devices that a copy leaves out.
//!
//! A tar cannot hold a socket. So the list goes in a pax comment, which other readers ignore.

use std::{
    io::{self, Read, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use tar::{Builder, Entry};

const MAX_NAMED: usize = 20;
const PAX_KEY: &str = "comment";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Skipped {
    #[serde(rename = "skipped_special_files")]
    names: Vec<String>,
    unnamed: u64,
}

impl Skipped {
    pub fn add(&mut self, name: &Path) {
        if self.names.len() < MAX_NAMED {
            self.names.push(name.to_string_lossy().into_owned());
        } else {
            self.unnamed = self.unnamed.saturating_add(1);
        }
    }

    /// Adds the list that `entry` carries, if it carries one.
    pub fn add_from(&mut self, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let comments = records.filter(|record| record.key() == Ok(PAX_KEY));
        for list in comments.flat_map(|it| serde_json::from_slice::<Self>(it.value_bytes())) {
            list.names.iter().for_each(|name| self.add(name.as_ref()));
            self.unnamed = self.unnamed.saturating_add(list.unnamed);
        }
        Ok(())
    }

    /// The first few, as paths inside the folder. From a guest, these are any text.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// How many more there are than [`Self::names`].
    pub fn unnamed(&self) -> u64 {
        self.unnamed
    }

    /// Has the tar's next entry carry the list.
    pub(crate) fn append_to(&self, tar: &mut Builder<impl Write>) -> io::Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        tar.append_pax_extensions([(PAX_KEY, &serde_json::to_vec(self)?[..])])
    }
}
