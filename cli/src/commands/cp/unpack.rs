//! Unpacks a tar that a hostile guest wrote. Nothing is written outside the folder, through a link,
//! or into a repository's `.git`, no mode is widened, and a file is replaced only when it is whole.

use std::{
    cell::Cell,
    fs::{self, DirBuilder, Permissions},
    io::{self, BufReader, Read},
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_protocol::{copied::Copied, text::quoted};
use tar::{Entry, EntryType};

use super::{
    atomic_file::{self, AtomicFile},
    repositories,
};

/// The limit on the name and headers of one entry, which the library holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_REPORTED: usize = 20;
const OWNER: u32 = 0o700;

/// `mode` is the folder's own, in the guest. Returns the first few paths that were left out.
pub fn unpack(
    input: impl Read,
    folder: &Path,
    mode: u32,
    copied: &mut Copied,
) -> Result<Vec<PathBuf>> {
    let mut tree = Tree::open(folder, mode)?;
    let read_limit = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        tar::Archive::new(LimitedReader(BufReader::with_capacity(1 << 16, input), &read_limit));
    for entry in archive.entries()? {
        let mut entry = entry?;
        read_limit.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let name = entry.path()?.into_owned();
        tree.write(&mut entry, &name, copied)
            .with_context(|| format!("the session sent {}", quoted(&name.to_string_lossy())))?;
        io::copy(&mut entry, &mut io::sink())?;
        read_limit.set(MAX_HEADER_BYTES);
    }
    // The sender is still writing the tar's end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    tree.close()
}

/// The mode for a guest's file at `path`: no wider than in the guest, or than the file that it replaces.
pub fn file_mode(path: &Path, in_guest: u32) -> u32 {
    let replaced = fs::metadata(path).map_or(0o777, |old| old.permissions().mode());
    in_guest & replaced & 0o777
}

/// The target, while it is written. A tar lists a folder's content right after the folder, so only
/// the folders above the current entry are remembered.
struct Tree {
    top: Folder,
    below: Vec<Folder>,
    left_out: Vec<PathBuf>,
}

struct Folder {
    path: PathBuf,
    /// The guest's mode, if this copy made the folder. A folder that was there keeps its own mode.
    new_mode: Option<u32>,
    /// The user's git looks here, so a new `.git` would be obeyed as a submodule's is.
    is_in_checkout: bool,
}

impl Tree {
    fn open(path: &Path, mode: u32) -> Result<Self> {
        // An earlier copy may have left a link in the target's place.
        ensure!(!path.is_symlink(), "it is a link");
        let top = if path.is_dir() {
            Folder::existing(path.to_owned(), repositories::is_in_checkout(path))
        } else {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            Folder::create(path.to_owned(), mode, false)?
        };
        Ok(Self { top, below: Vec::new(), left_out: Vec::new() })
    }

    fn close(mut self) -> Result<Vec<PathBuf>> {
        self.below.drain(..).rev().try_for_each(Folder::close)?;
        self.top.close()?;
        Ok(self.left_out)
    }

    fn current(&self) -> &Folder {
        self.below.last().unwrap_or(&self.top)
    }

    fn write(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        name: &Path,
        copied: &mut Copied,
    ) -> Result<()> {
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(name.components().all(is_plain), "it leads out of the target");
        let path = self.top.path.join(name).components().collect::<PathBuf>();
        if path == self.top.path || !self.enter_folders_above(&path)? || !self.admits(&path) {
            return Ok(());
        }
        let kind = entry.header().entry_type();
        let mode = entry.header().mode()?;
        match kind {
            EntryType::Directory => {
                match path.symlink_metadata() {
                    Ok(old) if old.is_dir() => return Ok(()),
                    Ok(_) => fs::remove_file(&path).map(|()| copied.add(name))?,
                    Err(_) => {}
                }
                self.below.push(Folder::create(path, mode, self.current().is_in_checkout)?);
                return Ok(());
            }
            EntryType::Symlink => {
                let leads_to = entry.link_name()?.context("a link to nothing")?;
                atomic_file::replace(&path, |link| symlink(&leads_to, link))?;
            }
            EntryType::Regular => {
                let mut new_file = AtomicFile::create(&path, file_mode(&path, mode))?;
                ensure!(io::copy(entry, &mut new_file.file)? == entry.size(), "it was cut short");
                let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
                new_file.file.set_modified(modified.unwrap_or(UNIX_EPOCH))?;
                new_file.commit()?;
            }
            _ => bail!("it is not a file, a folder or a symbolic link"),
        }
        copied.add(name);
        Ok(())
    }

    /// Everything above `path` must be a real folder. Returns false if one of those folders is left
    /// out.
    fn enter_folders_above(&mut self, path: &Path) -> Result<bool> {
        let parent = path.parent().context("it is in no folder")?;
        while let Some(done) = self.below.pop_if(|folder| !parent.starts_with(&folder.path)) {
            done.close()?;
        }
        for part in parent.strip_prefix(self.current().path.clone())? {
            let next = self.current().path.join(part);
            if !self.admits(&next) {
                return Ok(false);
            }
            ensure!(
                next.symlink_metadata().is_ok_and(|found| found.is_dir()),
                "it is not in a folder of the copy"
            );
            self.below.push(Folder::existing(next, self.current().is_in_checkout));
        }
        Ok(true)
    }

    /// Whether `path`, which is in the current folder, may be written. A refused path is noted.
    fn admits(&mut self, path: &Path) -> bool {
        let is_refused = repositories::is_metadata(path)
            || repositories::is_named_git(path) && self.current().is_in_checkout;
        if is_refused
            && self.left_out.len() < MAX_REPORTED
            && !self.left_out.iter().any(|known| known == path)
        {
            self.left_out.push(path.to_owned());
        }
        !is_refused
    }
}

impl Folder {
    fn existing(path: PathBuf, is_below_checkout: bool) -> Self {
        let is_in_checkout = is_below_checkout || repositories::is_checkout(&path);
        Self { path, new_mode: None, is_in_checkout }
    }

    /// The owner can write to the folder until it is closed.
    fn create(path: PathBuf, mode: u32, is_in_checkout: bool) -> io::Result<Self> {
        DirBuilder::new().mode(mode & 0o777 | OWNER).create(&path)?;
        Ok(Self { path, new_mode: Some(mode), is_in_checkout })
    }

    fn close(self) -> io::Result<()> {
        let Some(mode) = self.new_mode.filter(|mode| mode & OWNER != OWNER) else { return Ok(()) };
        let current = fs::metadata(&self.path)?.permissions().mode();
        fs::set_permissions(&self.path, Permissions::from_mode(current & (mode | !OWNER)))
    }
}

struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("the session sent an endless header"))?);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, process::Command};

    use super::*;

    /// Holds the folders `guest` and `laptop`.
    struct Sides(tempfile::TempDir);

    impl Sides {
        fn new(in_guest: &str, on_laptop: &str) -> Self {
            let sides = Self(tempfile::tempdir().unwrap());
            sides.shell(&format!(
                "mkdir guest laptop; (cd guest; {in_guest}); (cd laptop; {on_laptop})"
            ));
            sides
        }

        fn shell(&self, script: &str) -> String {
            let done = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output();
            let done = done.unwrap();
            assert!(done.status.success(), "{done:?}");
            String::from_utf8(done.stdout).unwrap().trim().to_owned()
        }

        /// Returns how many paths were left out.
        fn copy(&self, members: &str, target: &str, mode: u32) -> usize {
            self.shell(&format!("tar -C guest -cf all.tar {members}"));
            let tar = File::open(self.0.path().join("all.tar")).unwrap();
            unpack(tar, &self.0.path().join(target), mode, &mut Copied::default()).unwrap().len()
        }
    }

    #[test]
    fn nothing_is_written_into_the_metadata_of_any_existing_repository() {
        let sides = Sides::new(
            "for git in .git .GIT a/b/.Git linked/.git store new/.git; do
                 mkdir -p $git/hooks; echo evil | tee $git/config >$git/hooks/pre-commit
             done; mkdir module; echo evil >module/.git; echo good | tee notes >a/b/notes",
            "git init -q; mkdir -p a/b/.Git module; echo mine >module/.git
             git init -q --separate-git-dir store linked",
        );
        assert_eq!(sides.copy(".", "laptop", 0o755), 7);
        assert_eq!(sides.copy(".git/config store/hooks/pre-commit", "laptop", 0o755), 2);
        assert_eq!(sides.shell("grep -rlx evil laptop || true"), "");
        assert_eq!(sides.shell("cd laptop; cat notes a/b/notes module/.git"), "good\ngood\nmine");
    }

    #[test]
    fn a_repository_is_copied_whole_to_a_new_folder_and_only_once() {
        let sides = Sides::new("git init -q; git init -q nested", "git init -q; mkdir sub");
        assert_eq!(sides.copy(".", "laptop/copy", 0o755), 0);
        sides.shell("diff -r guest laptop/copy");
        assert_eq!(sides.copy(".", "laptop/copy", 0o755), 2);
        assert_eq!(sides.copy(".", "laptop/sub", 0o755), 2);
    }

    #[test]
    fn no_mode_is_wider_than_in_the_guest_or_than_what_it_replaces() {
        let sides = Sides::new(
            "mkdir -m 700 private; mkdir -m 777 kept; mkdir sealed; touch sealed/file env key run
             chmod 500 sealed; chmod 666 env; chmod 600 key; chmod 700 run",
            "mkdir -m 700 kept; touch env key; chmod 600 env; chmod 644 key",
        );
        sides.copy(".", "laptop", 0o755);
        sides.copy("key", "laptop/new", 0o700);
        let modes =
            sides.shell("cd laptop; stat -c %a private kept sealed env key run new | xargs");
        assert_eq!(modes, "700 700 500 600 600 700 700");
        sides.shell("test -f laptop/sealed/file; chmod -R u+w .");
    }

    #[test]
    fn a_target_inside_a_repositorys_metadata_is_refused_by_any_path() {
        let sides = Sides::new("true", "git init -q; ln -s .git/hooks docs; git init -q --bare b");
        let check =
            |target| repositories::check_target(&sides.0.path().join("laptop").join(target));
        for target in [".git", ".git/hooks/pre-commit", ".git/new/deep", "docs/pre-commit", "b/x"] {
            assert!(check(target).is_err(), "{target}");
        }
        for target in ["", ".gitignore", ".github/workflows/ci.yml", "copy/.git"] {
            check(target).unwrap();
        }
    }
}
