//! The made-up addresses that one guest has been given, and the names that they stand for.
//!
//! The Nth name gets the Nth address of the host's [`NameRange`], and only the last [`SLOTS`] are
//! remembered. There are far more addresses than that, so a stale address stands for nothing instead
//! of for another name.
//!
//! The table is also a file, because guests keep addresses across restarts of this process, and in
//! snapshots. Those may meet another range, so each slot in the file holds its own address: a format
//! byte, the address, N as 4 bytes, and the name after its length.

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::FileExt,
};

use anyhow::Result;
use ipnet::Ipv4Net;
use paddock_protocol::policy::{Destination, Hostname};

use crate::config::NameRange;

/// Every range starts at a multiple of this, so an address tells its slot.
const SLOTS: u32 = 4096;
const SLOT_BYTES: usize = 10 + Hostname::MAX_LENGTH;
const FORMAT: u8 = 2;
/// Such a slot has N as 8 bytes, and its address is the Nth of the default range.
const FORMAT_WITHOUT_ADDRESS: u8 = 1;

pub struct Names {
    file: File,
    range: Ipv4Net,
    slots: HashMap<u32, Slot>,
    numbers: HashMap<Hostname, u32>,
    next: u32,
}

struct Slot {
    number: u32,
    address: Ipv4Addr,
    name: Hostname,
}

impl Names {
    pub fn load(file: File, range: NameRange) -> Result<Self> {
        let mut bytes = Vec::new();
        (&file).take(offset_of(SLOTS)).read_to_end(&mut bytes)?;
        let range = range.into();
        let mut names =
            Self { file, range, slots: HashMap::new(), numbers: HashMap::new(), next: 0 };
        let mut slots: Vec<_> = bytes.chunks(SLOT_BYTES).filter_map(Slot::decode).collect();
        slots.sort_by_key(|slot| slot.number);
        slots.into_iter().for_each(|slot| names.remember(slot));
        Ok(names)
    }

    pub fn address_for(&mut self, name: &Hostname) -> Ipv4Addr {
        // A name that is about to be forgotten moves up, so that a fresh answer is always good.
        let is_good = |slot: &&Slot| {
            self.next.wrapping_sub(slot.number) < SLOTS / 2 && self.range.contains(&slot.address)
        };
        let known = self.numbers.get(name).and_then(|number| self.slots.get(&(number % SLOTS)));
        if let Some(slot) = known.filter(is_good) {
            return slot.address;
        }
        let address = nth_address(self.range, self.next);
        let slot = Slot { number: self.next, address, name: name.clone() };
        if let Err(error) = self.file.write_all_at(&slot.encode(), offset_of(slot.number % SLOTS)) {
            tracing::warn!("cannot save the address of a name: {error}");
        }
        self.remember(slot);
        address
    }

    pub fn destination(&self, address: IpAddr) -> Destination {
        let slot = slot_of(address).and_then(|slot| self.slots.get(&slot));
        match slot.filter(|slot| slot.address == address) {
            Some(slot) => Destination::Name(slot.name.clone()),
            None => Destination::Address(address),
        }
    }

    fn remember(&mut self, slot: Slot) {
        let number = slot.number;
        let name = slot.name.clone();
        if let Some(old) = self.slots.insert(number % SLOTS, slot)
            && self.numbers.get(&old.name) == Some(&old.number)
        {
            self.numbers.remove(&old.name);
        }
        self.numbers.insert(name, number);
        self.next = number.wrapping_add(1);
    }
}

/// Reads one name from the table's file, for a process that does not keep the table.
pub fn look_up(table: &File, address: IpAddr) -> Option<Hostname> {
    let mut slot = [0; SLOT_BYTES];
    table.read_at(&mut slot, offset_of(slot_of(address)?)).ok()?;
    Slot::decode(&slot).filter(|slot| slot.address == address).map(|slot| slot.name)
}

fn slot_of(address: IpAddr) -> Option<u32> {
    let IpAddr::V4(address) = address else { return None };
    Some(address.to_bits().wrapping_sub(1) % SLOTS)
}

fn offset_of(slot: u32) -> u64 {
    u64::from(slot) * SLOT_BYTES as u64
}

/// Counts from the range's second address, and wraps at a multiple of [`SLOTS`].
fn nth_address(range: Ipv4Net, number: u32) -> Ipv4Addr {
    let addresses = range.hostmask().to_bits() / SLOTS * SLOTS;
    Ipv4Addr::from_bits(range.network().to_bits() + 1 + number % addresses)
}

impl Slot {
    fn encode(&self) -> Vec<u8> {
        let name = self.name.as_str().as_bytes();
        let number = self.number.to_be_bytes();
        [&[FORMAT][..], &self.address.octets(), &number, &[name.len() as u8], name].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (format, rest) = bytes.split_first()?;
        let (address, rest) = rest.split_first_chunk::<4>()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first()?;
        let name = str::from_utf8(rest.get(..usize::from(*length))?).ok()?.parse().ok()?;
        let number = u32::from_be_bytes(*number);
        let address = match *format {
            FORMAT => Ipv4Addr::from(*address),
            FORMAT_WITHOUT_ADDRESS => nth_address(NameRange::default().into(), number),
            _ => return None,
        };
        Some(Self { number, address, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(index: u32) -> Hostname {
        format!("n{index}.test").parse().unwrap()
    }

    #[test]
    fn the_table_is_bounded_and_survives_a_restart() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = || Names::load(file.reopen().unwrap(), NameRange::default()).unwrap();
        let mut names = load();
        let given: Vec<_> = (0..=SLOTS).map(|index| names.address_for(&name(index))).collect();
        assert!(file.as_file().metadata().unwrap().len() <= offset_of(SLOTS));

        let mut names = load();
        assert_eq!(names.destination(given[1].into()), Destination::Name(name(1)));
        assert_eq!(names.destination(given[0].into()), Destination::Address(given[0].into()));
        assert_eq!(names.address_for(&name(SLOTS)), given[SLOTS as usize]);
        assert!(!given.contains(&names.address_for(&name(SLOTS + 1))));
    }

    #[test]
    fn an_address_from_an_earlier_release_or_range_still_stands_for_its_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        // The first release's slot for its 131,079th name, by when it had begun its range again.
        let slot = [&[1][..], &131_078_u64.to_be_bytes(), b"\x07n0.test"].concat();
        file.as_file().write_all_at(&slot, offset_of(6)).unwrap();
        let load =
            |range: &str| Names::load(file.reopen().unwrap(), range.parse().unwrap()).unwrap();
        let given =
            ["100.64.0.0/18", "172.16.0.0/12"].map(|range| load(range).address_for(&name(0)));
        assert_eq!(given, [Ipv4Addr::new(100, 64, 32, 8), Ipv4Addr::new(172, 18, 0, 9)]);

        for address in given.into_iter().chain([Ipv4Addr::new(198, 18, 16, 7)]).map(IpAddr::from) {
            assert_eq!(load("10.0.0.0/8").destination(address), Destination::Name(name(0)));
            assert_eq!(look_up(file.as_file(), address), Some(name(0)));
        }
    }
}
