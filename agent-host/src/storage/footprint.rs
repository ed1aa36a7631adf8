//! How much of the store a session really takes. A session's files are reflinks of its template's, so
//! neither their sizes nor their counts of blocks say that.

use std::{ops::Range, path::Path};

use anyhow::Result;
use fiemap::{Fiemap, FiemapFlags};
use paddock_protocol::{Mebibytes, host_link::Image};

use super::{folder::Folder, snapshot_store::SnapshotStore, store::Store};
use crate::platform::{files, jail::open_in_jail};

/// The blocks of a session with no VM that no template has. Blocks that the session shares with a snapshot
/// are counted here, and not for the snapshot.
pub fn footprint(store: &Store, folder: &Folder, image: &Image) -> Result<Mebibytes> {
    let mut templates = files::under(&store.templates());
    match image {
        Image::BuiltIn(_) => templates.extend(files::under(&store.images())),
        Image::Layer(id) => {
            templates.extend(files::under(&SnapshotStore(store.clone()).named(*id).0))
        }
    }
    let mut shared = Vec::new();
    for file in templates {
        shared.extend(extents(&file)?.collect::<Result<Vec<_>>>()?);
    }
    let shared = Blocks::new(shared);

    let saved = folder.saved();
    let own = match saved.0.exists() {
        true => files::list(&saved.0)?,
        false => [folder.disk()].into_iter().chain(folder.volumes()).collect(),
    };
    let mut bytes = 0;
    // The guest decides how many extents its disk has, so those are not collected.
    for file in own.iter().filter(|path| path.is_file()) {
        for extent in extents(file)? {
            bytes += shared.bytes_outside(&extent?);
        }
    }
    Ok(Mebibytes::from_bytes(bytes))
}

/// Where a file is on the store's device.
fn extents(file: &Path) -> Result<impl Iterator<Item = Result<Range<u64>>>> {
    let extents = Fiemap::with_flags(open_in_jail(file)?, FiemapFlags::SYNC);
    Ok(extents.map(|extent| Ok(extent.map(|it| it.fe_physical..it.fe_physical + it.fe_length)?)))
}

/// Ranges of a device, in order and with no overlap.
struct Blocks(Vec<Range<u64>>);

impl Blocks {
    fn new(mut ranges: Vec<Range<u64>>) -> Self {
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        Self(ranges)
    }

    fn bytes_outside(&self, extent: &Range<u64>) -> u64 {
        let first = self.0.partition_point(|range| range.end <= extent.start);
        let overlaps = self.0[first..].iter().take_while(|range| range.start < extent.end);
        let inside: u64 =
            overlaps.map(|range| range.end.min(extent.end) - range.start.max(extent.start)).sum();
        extent.end - extent.start - inside
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_several_templates_have_are_taken_off_once() {
        let shared = Blocks::new(vec![40..50, 10..20, 12..15, 15..30]);
        for (extent, outside) in [(0..10, 10), (10..30, 0), (25..45, 10), (0..60, 30), (50..55, 5)]
        {
            assert_eq!(shared.bytes_outside(&extent), outside, "{extent:?}");
        }
    }
}
