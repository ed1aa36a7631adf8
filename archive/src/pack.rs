//! A folder as a tar that keeps modes, times, links of both kinds, and holes.

use std::{
    collections::{HashMap, hash_map},
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tar::{Builder, EntryType, Header};

use crate::Skipped;

const SHRANK: &str = "it shrank while it was copied";

/// Writes a tar of what is in `folder`. The last entry is the folder itself, and carries the list of
/// what was skipped. After an error the tar has no end, so no reader takes it for whole.
pub fn pack(folder: &Path, output: impl Write) -> Result<Skipped> {
    ensure!(fs::metadata(folder)?.is_dir(), "it is not a folder");
    let mut packer = Packer {
        tar: Builder::new(Box::new(output)),
        root: folder,
        first_names: HashMap::new(),
        skipped: Skipped::default(),
    };
    packer.tar.follow_symlinks(false);
    if let Err(error) = packer.add_content(Path::new("")) {
        // A builder that is dropped writes the tar's end, whose zeros could pass for the rest of a file.
        *packer.tar.get_mut() = Box::new(io::sink());
        return Err(error);
    }
    let Packer { mut tar, skipped, .. } = packer;
    skipped.append_to(&mut tar)?;
    tar.append_dir(".", folder)?;
    tar.into_inner()?.flush()?;
    Ok(skipped)
}

struct Packer<'a> {
    tar: Builder<Box<dyn Write + 'a>>,
    root: &'a Path,
    /// For each file with several names, by device and inode: the name that has the content.
    first_names: HashMap<(u64, u64), PathBuf>,
    skipped: Skipped,
}

impl Packer<'_> {
    fn add_content(&mut self, folder: &Path) -> Result<()> {
        let entries = fs::read_dir(self.root.join(folder));
        for entry in entries.with_context(|| Path::new(".").join(folder).display().to_string())? {
            let entry = entry?;
            let name = folder.join(entry.file_name());
            let context = || name.display().to_string();
            let metadata = match entry.metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                metadata => metadata.with_context(context)?,
            };
            if metadata.is_file() {
                self.add_file(&name, &metadata).with_context(context)?;
            } else if metadata.is_dir() || metadata.is_symlink() {
                self.tar.append_path_with_name(entry.path(), &name).with_context(context)?;
            } else {
                self.skipped.add(&name);
            }
            if metadata.is_dir() {
                self.add_content(&name)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, name: &Path, metadata: &Metadata) -> Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.nlink() > 1 {
            match self.first_names.entry((metadata.dev(), metadata.ino())) {
                hash_map::Entry::Occupied(first) => {
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    return Ok(self.tar.append_link(&mut header, name, first.get())?);
                }
                hash_map::Entry::Vacant(place) => _ = place.insert(name.to_owned()),
            }
        }
        let mut file = File::open(self.root.join(name))?;
        if !has_holes(&file, metadata) {
            let content = ExactLength(file.take(metadata.len()));
            return Ok(self.tar.append_data(&mut header, name, content)?);
        }
        // The library sends only the parts that hold data, but does not notice if those are cut short.
        self.tar.append_file(name, &mut file)?;
        ensure!(file.metadata()?.len() >= metadata.len(), SHRANK);
        Ok(())
    }
}

/// A file that its filesystem has compressed also takes little room, so the kernel is asked too.
#[cfg(target_os = "linux")]
fn has_holes(file: &File, metadata: &Metadata) -> bool {
    use rustix::fs::{SeekFrom, seek};

    const STAT_BLOCK_BYTES: u64 = 512;
    metadata.blocks() * STAT_BLOCK_BYTES < metadata.len() && {
        let first_hole = seek(file, SeekFrom::Hole(0));
        let _ = seek(file, SeekFrom::Start(0));
        first_hole.is_ok_and(|offset| offset < metadata.len())
    }
}

/// The library finds no holes here. The zeros are sent, and the other end makes holes of them.
#[cfg(not(target_os = "linux"))]
fn has_holes(_: &File, _: &Metadata) -> bool {
    false
}

/// A file's content must be as long as its header says, or the reader takes the next entry for content.
struct ExactLength(io::Take<File>);

impl Read for ExactLength {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other(SHRANK)),
            length => Ok(length),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{os::unix::net::UnixListener, process::Command};

    use super::*;

    #[test]
    fn gnu_tar_finds_links_holes_and_times_and_no_special_file() {
        let folder = tempfile::tempdir().unwrap();
        let shell = |script| {
            let done = Command::new("sh").args(["-ec", script]).current_dir(&folder).output();
            let done = done.unwrap();
            assert!(done.status.success() && done.stderr.is_empty(), "{done:?}");
            String::from_utf8(done.stdout).unwrap()
        };
        shell(
            "mkdir -p in/sub out; cd in; echo a >sub/a; ln sub/a b; mkfifo sub/pipe
             truncate -s 1G holes; echo end >>holes; touch -d @1000 b sub .",
        );
        UnixListener::bind(folder.path().join("in/socket")).unwrap();
        shell("touch -d @2000 in");
        let mut tar = Vec::new();
        let skipped = pack(&folder.path().join("in"), &mut tar).unwrap();
        let mut names = skipped.names().to_vec();
        names.sort();
        assert_eq!(names, ["socket", "sub/pipe"]);
        assert!(tar.len() < 1 << 20);

        fs::write(folder.path().join("all.tar"), tar).unwrap();
        let look = "cd out; tar -xf ../all.tar; echo * sub/*; stat -c %Y . sub b; stat -c %h b; tail -c 4 holes";
        assert_eq!(shell(look), "b holes sub sub/a\n2000\n1000\n1000\n2\nend\n");
    }
}
