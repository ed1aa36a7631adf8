//! Unpacks a tar that a hostile guest wrote. Nothing is written outside the folder, through a link,
//! or into a repository's `.git`, no mode is widened, and a file is replaced only when it is whole.

use std::{
    cell::Cell,
    collections::HashSet,
    fs::{self, DirBuilder, Metadata},
    io::{self, BufReader, Read},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_archive::{
    Skipped, SparseWriter,
    attributes::{OWNER, set_mode, set_modified, unlock},
};
use paddock_protocol::{copied::Copied, text::quoted};
use tar::{Entry, EntryType};
use tokio_util::sync::CancellationToken;

use super::{
    atomic_file::{self, AtomicFile},
    repositories,
};

/// The limit on the name and headers of one entry, which the library holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_REPORTED: usize = 20;
/// How many files of one copy a hard link can lead to.
const MAX_REMEMBERED: usize = 4 << 20;

/// What a copy did not bring.
#[derive(Default)]
pub struct LeftOut {
    /// The first few paths that belong to git.
    pub of_git: Vec<PathBuf>,
    pub special: Skipped,
}

/// `mode` is the folder's own, in the guest. `cancel` ends a file's holes, which need no input.
pub fn unpack(
    input: impl Read,
    folder: &Path,
    mode: u32,
    copied: &mut Copied,
    cancel: CancellationToken,
) -> Result<LeftOut> {
    let mut tree = Tree::open(folder, mode, cancel)?;
    let read_limit = Cell::new(MAX_HEADER_BYTES);
    let mut archive =
        tar::Archive::new(LimitedReader(BufReader::with_capacity(1 << 16, input), &read_limit));
    for entry in archive.entries()? {
        let mut entry = entry?;
        read_limit.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        let name = entry.path()?.into_owned();
        tree.write(&mut entry, &name, copied)
            .with_context(|| format!("the session sent {}", quoted(&name.to_string_lossy())))?;
        io::copy(&mut Cancellable(&mut entry, &tree.cancel), &mut io::sink())?;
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
    /// The files that this copy has made, by device and inode. A hard link may lead to no other file.
    written: HashSet<(u64, u64)>,
    writer: SparseWriter,
    left_out: LeftOut,
    cancel: CancellationToken,
}

struct Folder {
    path: PathBuf,
    /// The mode to set once the folder is filled, if the folder is to be read-only: the guest's for a
    /// new folder, and its own for a folder that was there.
    final_mode: Option<u32>,
    modified: Option<u64>,
    /// The user's git looks here, so a new `.git` would be obeyed as a submodule's is.
    is_in_checkout: bool,
}

impl Tree {
    fn open(path: &Path, mode: u32, cancel: CancellationToken) -> Result<Self> {
        // An earlier copy may have left a link in the target's place.
        ensure!(!path.is_symlink(), "it is a link");
        let top = if path.is_dir() {
            Folder::existing(path.to_owned(), repositories::is_in_checkout(path))?
        } else {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            Folder::create(path.to_owned(), mode, false)?
        };
        Ok(Self {
            top,
            below: Vec::new(),
            written: HashSet::new(),
            writer: SparseWriter::default(),
            left_out: LeftOut::default(),
            cancel,
        })
    }

    fn close(mut self) -> Result<LeftOut> {
        self.close_folders()?;
        Ok(std::mem::take(&mut self.left_out))
    }

    fn close_folders(&mut self) -> io::Result<()> {
        self.below.iter_mut().rev().chain([&mut self.top]).try_for_each(Folder::close)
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
        let path = self.path_of(name).context("it leads out of the target")?;
        let kind = entry.header().entry_type();
        let modified = entry.header().mtime()?;
        if path == self.top.path {
            self.top.modified = Some(modified);
            if kind.is_dir() {
                self.left_out.special.add_from(entry)?;
            }
            return Ok(());
        }
        if !self.enter_folders_above(&path)? || !self.admits(&path) {
            return Ok(());
        }
        let mode = entry.header().mode()?;
        match kind {
            EntryType::Directory => {
                let is_in_checkout = self.current().is_in_checkout;
                let folder = match path.symlink_metadata() {
                    Ok(old) if old.is_dir() => Folder::existing(path, is_in_checkout)?,
                    Ok(_) => {
                        fs::remove_file(&path).map(|()| copied.add(name))?;
                        Folder::create(path, mode, is_in_checkout)?
                    }
                    Err(_) => Folder::create(path, mode, is_in_checkout)?,
                };
                self.below.push(Folder { modified: Some(modified), ..folder });
                return Ok(());
            }
            EntryType::Fifo | EntryType::Char | EntryType::Block => {
                self.left_out.special.add(name);
                return Ok(());
            }
            EntryType::Symlink => {
                let leads_to = entry.link_name()?.context("a link to nothing")?;
                atomic_file::replace(&path, |link| symlink(&leads_to, link))?;
                set_modified(&path, modified)?;
            }
            EntryType::Link => {
                self.link(&entry.link_name()?.context("a link to nothing")?, &path)?;
            }
            EntryType::Regular | EntryType::GNUSparse => {
                let new_file = AtomicFile::create(&path, file_mode(&path, mode))?;
                let length =
                    self.writer.fill(&new_file.file, Cancellable(&mut *entry, &self.cancel))?;
                ensure!(length == entry.size(), "it was cut short");
                if self.written.len() < MAX_REMEMBERED {
                    self.written.insert(identity(&new_file.file.metadata()?));
                }
                new_file.commit()?;
                set_modified(&path, modified)?;
            }
            _ => bail!("it is not a file, a folder or a link"),
        }
        copied.add(name);
        Ok(())
    }

    /// `None` if the name leads out of the target.
    fn path_of(&self, name: &Path) -> Option<PathBuf> {
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        name.components().all(is_plain).then(|| self.top.path.join(name).components().collect())
    }

    /// Gives a file of this copy another name. A link to any other file would let the guest move that
    /// file's content to where it is published, or sent back.
    fn link(&mut self, original: &Path, path: &Path) -> Result<()> {
        const FOREIGN: &str = "it is a hard link to what is not a file of this copy";
        let original = self.path_of(original).context(FOREIGN)?;
        if self.left_out.of_git.iter().any(|refused| original.starts_with(refused)) {
            self.note_left_out(path);
            return Ok(());
        }
        let found = original.symlink_metadata().ok();
        let found = found.filter(|it| it.is_file() && self.written.contains(&identity(it)));
        let found = found.context(FOREIGN)?;
        // Renaming one name of a file over another would leave both.
        if path.symlink_metadata().is_ok_and(|old| identity(&old) == identity(&found)) {
            return Ok(());
        }
        set_mode(&original, file_mode(path, found.mode()))?;
        Ok(atomic_file::replace(path, |link| fs::hard_link(&original, link))?)
    }

    /// Everything above `path` must be a real folder. Returns false if one of those folders is left
    /// out.
    fn enter_folders_above(&mut self, path: &Path) -> Result<bool> {
        let parent = path.parent().context("it is in no folder")?;
        while let Some(mut done) = self.below.pop_if(|folder| !parent.starts_with(&folder.path)) {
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
            self.below.push(Folder::existing(next, self.current().is_in_checkout)?);
        }
        Ok(true)
    }

    /// Whether `path`, which is in the current folder, may be written. A refused path is noted.
    fn admits(&mut self, path: &Path) -> bool {
        let is_refused = repositories::is_metadata(path)
            || repositories::is_named_git(path) && self.current().is_in_checkout;
        if is_refused {
            self.note_left_out(path);
        }
        !is_refused
    }

    fn note_left_out(&mut self, path: &Path) {
        let noted = &mut self.left_out.of_git;
        if noted.len() < MAX_REPORTED && !noted.iter().any(|known| known == path) {
            noted.push(path.to_owned());
        }
    }
}

impl Drop for Tree {
    /// A copy that fails must not leave a read-only folder writable.
    fn drop(&mut self) {
        let _ = self.close_folders();
    }
}

/// The owner can write to a folder until it is closed.
impl Folder {
    fn existing(path: PathBuf, is_below_checkout: bool) -> io::Result<Self> {
        let final_mode = unlock(&path)?;
        let is_in_checkout = is_below_checkout || repositories::is_checkout(&path);
        Ok(Self { path, final_mode, modified: None, is_in_checkout })
    }

    fn create(path: PathBuf, mode: u32, is_in_checkout: bool) -> io::Result<Self> {
        DirBuilder::new().mode(mode & 0o777 | OWNER).create(&path)?;
        let within_umask = fs::metadata(&path)?.mode() & 0o7777;
        let final_mode = (mode & OWNER != OWNER).then_some(within_umask & (mode | !OWNER));
        Ok(Self { path, final_mode, modified: None, is_in_checkout })
    }

    fn close(&mut self) -> io::Result<()> {
        if let Some(seconds) = self.modified.take() {
            // Another user's folder, such as /tmp, may be written to and not changed.
            let _ = set_modified(&self.path, seconds);
        }
        self.final_mode.take().map_or(Ok(()), |mode| set_mode(&self.path, mode))
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

struct Cancellable<'a, R>(R, &'a CancellationToken);

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() {
            return Err(io::Error::other("the copy was cancelled"));
        }
        self.0.read(buffer)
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
            self.unpack(target, mode).unwrap().of_git.len()
        }

        /// Unpacks `all.tar`.
        fn unpack(&self, target: &str, mode: u32) -> Result<LeftOut> {
            let tar = File::open(self.0.path().join("all.tar")).unwrap();
            let target = self.0.path().join(target);
            unpack(tar, &target, mode, &mut Copied::default(), CancellationToken::new())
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
    fn a_hard_link_leads_only_to_a_file_of_the_same_copy_and_widens_no_mode() {
        let sides = Sides::new(
            "echo new >a; ln a b; mkdir .git; echo evil >.git/c; ln .git/c c",
            "git init -q; echo secret >.env; ln -s .. up; touch b; chmod 600 b",
        );
        assert_eq!(sides.copy("a b .git/c c", "laptop", 0o755), 2);
        assert_eq!(sides.shell("cd laptop; test ! -e c; stat -c '%a %h' b"), "600 2");
        for original in [".env", ".git/config", "up/guest/a", "../guest/a", "up"] {
            sides.shell(&format!(
                "tar -C guest -Pcf all.tar --transform 's,^a$,{original},RSh' a b"
            ));
            let refusal = format!("{:#}", sides.unpack("laptop", 0o755).err().unwrap());
            assert!(refusal.contains("not a file of this copy"), "{original}: {refusal}");
        }
    }

    #[test]
    fn a_copy_that_fails_leaves_a_read_only_folder_as_it_was() {
        let sides = Sides::new("mkdir sealed; seq 9999 >sealed/file", "mkdir -m 550 sealed");
        sides.shell("tar -C guest -cf whole.tar sealed; head -c 4096 whole.tar >all.tar");
        assert!(sides.unpack("laptop", 0o755).is_err());
        assert_eq!(sides.shell("stat -c %a laptop/sealed; ls -A laptop/sealed"), "550");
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
