//! What takes the room in the store. Files share blocks, so each block is counted once, for the first
//! kind of file that has the block.

use std::{cmp::Reverse, collections::HashMap, fs, ops::Range, path::PathBuf};

use anyhow::Result;
use fiemap::{Fiemap, FiemapExtentFlags};
use paddock_protocol::{
    Mebibytes,
    api::{SnapshotUsage, StoreUsage},
};

use super::{folder::Folder, store::Store};
use crate::platform::{files, jail::open_in_jail};

const BLOCK_BYTES: u64 = 4096;
/// A larger store is measured in coarser units, so that the bitmap stays within 32 MiB.
const MAX_UNITS: u64 = 1 << 28;
const WORDS_PER_PAGE: usize = 512;
const NAMED_SNAPSHOTS: usize = 20;

/// Files may come and go meanwhile, and those that have gone count for nothing.
pub fn measure(store: &Store) -> Result<StoreUsage> {
    let size = store.size()?;
    let mut seen = Bitmap::for_device(size);
    let mut count = |files: Vec<PathBuf>| {
        Mebibytes::from_bytes(files.into_iter().map(|file| seen.add_file(file)).sum())
    };
    let mut disks = Vec::new();
    let mut memory = Vec::new();
    for folder in files::list(&store.sessions())?.into_iter().map(Folder) {
        let saved = folder.saved();
        // The jail is left out, since the VM can write there. Its files are links to these.
        disks.extend(folder.volumes().into_iter().chain([folder.disk(), saved.disk()]));
        memory.extend([saved.memory(), folder.base_memory()]);
    }
    let caches =
        count([store.images(), store.templates()].iter().flat_map(|it| files::under(it)).collect());
    let volumes = count(files::under(&store.volumes()));
    let sessions = count(disks);
    let mut snapshots = count(memory);
    let mut largest_snapshots = Vec::new();
    // Ids sort by time.
    for folder in files::list(&store.snapshots())? {
        let size = count(files::under(&folder));
        snapshots.0 += size.0;
        let id = folder.file_name().and_then(|name| name.to_str()?.parse().ok());
        largest_snapshots.extend(id.map(|id| SnapshotUsage { id, size }));
    }
    largest_snapshots.sort_by_key(|snapshot| Reverse(snapshot.size));
    largest_snapshots.truncate(NAMED_SNAPSHOTS);
    Ok(StoreUsage {
        size,
        free: store.free()?,
        sessions,
        snapshots,
        volumes,
        caches,
        largest_snapshots,
    })
}

/// The parts of a device that have been counted.
struct Bitmap {
    unit: u64,
    /// Sparse, since Btrfs's addresses are not bounded by its size.
    pages: HashMap<u64, Box<[u64; WORDS_PER_PAGE]>>,
}

impl Bitmap {
    fn for_device(size: Mebibytes) -> Self {
        let unit = (size.bytes() / MAX_UNITS).next_power_of_two().max(BLOCK_BYTES);
        Self { unit, pages: HashMap::new() }
    }

    /// Returns how many of the file's bytes had not been counted.
    fn add_file(&mut self, path: PathBuf) -> u64 {
        let extents = open_in_jail(&path)
            .into_iter()
            .flat_map(|it: fs::File| Fiemap::new(it).map_while(Result::ok));
        let add = |extent: fiemap::FiemapExtent| match extent
            .fe_flags
            .contains(FiemapExtentFlags::UNKNOWN)
        {
            // Data that is not written yet has no place on the device.
            true => extent.fe_length,
            false => self.add(extent.fe_physical..extent.fe_physical + extent.fe_length),
        };
        extents.map(add).sum()
    }

    fn add(&mut self, bytes: Range<u64>) -> u64 {
        let end = bytes.end.div_ceil(self.unit);
        let mut next = bytes.start / self.unit;
        let mut added = 0;
        while next < end {
            let width = (64 - next % 64).min(end - next);
            let mask = u64::MAX >> (64 - width) << (next % 64);
            let index = next / 64;
            let page = self.pages.entry(index / WORDS_PER_PAGE as u64);
            let word =
                &mut page.or_insert_with(|| Box::new([0; _]))[index as usize % WORDS_PER_PAGE];
            added += u64::from((mask & !*word).count_ones());
            *word |= mask;
            next += width;
        }
        added * self.unit
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_block_is_counted_once(extents in prop::collection::vec((32_600..33_000u64, 0..200u64), 0..12)) {
            let mut bitmap = Bitmap::for_device(Mebibytes::gib(100));
            let mut seen = HashSet::new();
            for (first, count) in extents {
                let new = (first..first + count).filter(|block| seen.insert(*block)).count() as u64;
                prop_assert_eq!(bitmap.add(first * BLOCK_BYTES..(first + count) * BLOCK_BYTES), new * BLOCK_BYTES);
            }
        }
    }
}
