//! The made-up addresses that one guest has been given, and the names that they stand for.
//!
//! The Nth name gets the Nth address of 198.18.0.0/15, and only the last [`SLOTS`] are remembered.
//! There are far more addresses than that, so a stale address stands for nothing instead of for
//! another name. The table is also a file, because guests keep addresses across restarts of this
//! process. Each slot in the file holds a format byte, N as 8 bytes, and the name after its length.

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::FileExt,
};

use anyhow::Result;
use paddock_protocol::policy::{Destination, Hostname};

const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
/// A multiple of [`SLOTS`], so that an address tells its slot.
const ADDRESSES: u64 = 31 * SLOTS;
const SLOTS: u64 = 4096;
const SLOT_BYTES: usize = 10 + Hostname::MAX_LENGTH;
const FORMAT: u8 = 1;

pub struct Names {
    file: File,
    slots: HashMap<u64, (u64, Hostname)>,
    numbers: HashMap<Hostname, u64>,
    next: u64,
}

impl Names {
    pub fn load(file: File) -> Result<Self> {
        let mut bytes = Vec::new();
        (&file).take(SLOTS * SLOT_BYTES as u64).read_to_end(&mut bytes)?;
        let mut names = Self { file, slots: HashMap::new(), numbers: HashMap::new(), next: 0 };
        let mut entries: Vec<_> = bytes.chunks(SLOT_BYTES).filter_map(decode).collect();
        entries.sort_by_key(|(number, _)| *number);
        entries.into_iter().for_each(|(number, name)| names.remember(number, name));
        Ok(names)
    }

    pub fn address_for(&mut self, name: &Hostname) -> Ipv4Addr {
        // A name that is about to be forgotten moves up, so that a fresh answer is always good.
        let known = self.numbers.get(name).filter(|number| self.next - **number < SLOTS / 2);
        let number = known.copied().unwrap_or_else(|| {
            let number = self.next;
            let text = name.as_str().as_bytes();
            let slot = [&[FORMAT][..], &number.to_be_bytes(), &[text.len() as u8], text].concat();
            if let Err(error) = self.file.write_all_at(&slot, number % SLOTS * SLOT_BYTES as u64) {
                tracing::warn!("cannot save the address of a name: {error}");
            }
            self.remember(number, name.clone());
            number
        });
        address_of(number)
    }

    pub fn destination(&self, address: IpAddr) -> Destination {
        let name = || {
            let (number, name) = self.slots.get(&slot_of(address)?)?;
            (address_of(*number) == address).then(|| Destination::Name(name.clone()))
        };
        name().unwrap_or(Destination::Address(address))
    }

    fn remember(&mut self, number: u64, name: Hostname) {
        if let Some((old_number, old_name)) =
            self.slots.insert(number % SLOTS, (number, name.clone()))
            && self.numbers.get(&old_name) == Some(&old_number)
        {
            self.numbers.remove(&old_name);
        }
        self.numbers.insert(name, number);
        self.next = number + 1;
    }
}

/// Reads one name from the table's file, for a process that does not keep the table.
pub fn look_up(table: &File, address: IpAddr) -> Option<Hostname> {
    let mut slot = [0; SLOT_BYTES];
    table.read_at(&mut slot, slot_of(address)? * SLOT_BYTES as u64).ok()?;
    decode(&slot).filter(|(number, _)| address_of(*number) == address).map(|(_, name)| name)
}

fn slot_of(address: IpAddr) -> Option<u64> {
    let IpAddr::V4(address) = address else { return None };
    Some(u64::from(address.to_bits().checked_sub(FIRST)?) % SLOTS)
}

fn address_of(number: u64) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST + (number % ADDRESSES) as u32)
}

fn decode(slot: &[u8]) -> Option<(u64, Hostname)> {
    let (number, rest) = slot.strip_prefix(&[FORMAT])?.split_first_chunk()?;
    let (length, rest) = rest.split_first()?;
    let name = str::from_utf8(rest.get(..usize::from(*length))?).ok()?;
    Some((u64::from_be_bytes(*number), name.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_survives_a_restart() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut names = Names::load(file.reopen().unwrap()).unwrap();
        let name = |index: u64| format!("n{index}.test").parse::<Hostname>().unwrap();
        let given: Vec<_> = (0..=SLOTS).map(|index| names.address_for(&name(index))).collect();
        assert!(file.as_file().metadata().unwrap().len() <= SLOTS * SLOT_BYTES as u64);

        let mut names = Names::load(file.reopen().unwrap()).unwrap();
        assert_eq!(names.destination(given[1].into()), Destination::Name(name(1)));
        assert_eq!(names.destination(given[0].into()), Destination::Address(given[0].into()));
        assert_eq!(names.address_for(&name(SLOTS)), given[SLOTS as usize]);
        assert!(!given.contains(&names.address_for(&name(SLOTS + 1))));
    }
}
