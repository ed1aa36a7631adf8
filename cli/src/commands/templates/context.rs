//! Packs the files that a Dockerfile reads. No other file leaves this machine.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io::{self, BufWriter, ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use paddock_client::output;
use paddock_protocol::{
    Mebibytes,
    dockerfile::{EVERYTHING, Outline},
    template::Definition,
    text::quoted,
};
use paddock_text::encoding;
use tar::{Header, HeaderMode};

use super::patterns::{IgnoreRules, Pattern};

const MAX_SIZE: Mebibytes = Mebibytes::gib(4);
const MAX_FILES: usize = 500_000;
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Reads the Dockerfile into the definition, unless its text is there, and returns a tar of the context.
/// Paths are relative to `folder`. `keep` gets the real path of each file and folder, and may leave out more.
/// The same files always give the same tar.
pub fn pack(
    definition: &mut Definition,
    folder: &Path,
    keep: &dyn Fn(&Path) -> bool,
) -> Result<File> {
    let dockerfile = folder.join(definition.dockerfile.as_deref().unwrap_or("Dockerfile"));
    if definition.dockerfile_text.is_none() {
        let missing = || format!("there is no file {}", dockerfile.display());
        definition.dockerfile_text = Some(read_text(&dockerfile)?.with_context(missing)?);
    }
    let outline = Outline::read(definition).map_err(anyhow::Error::msg)?;
    let root = match &definition.context {
        Some(context) => folder.join(context),
        None => dockerfile.parent().unwrap_or(folder).to_owned(),
    };
    let root = Path::new(".").join(root);
    let root = root.canonicalize().with_context(|| format!("cannot read {}", root.display()))?;

    let rules = read_rules(&dockerfile, &root)?;
    let mut selection =
        Selection::of(&root, &rules, keep, outline.sources.iter().map(String::as_str))?;
    if selection.has_link_on_the_way {
        selection = Selection::of(&root, &rules, keep, [EVERYTHING])?;
    } else if let Some(source) = outline.sources.iter().find(|source| selection.lacks(source)) {
        bail!(
            "the Dockerfile reads {}, which is ignored or is not in {}. `--context` names another folder",
            quoted(source),
            root.display()
        );
    }
    selection.write()
}

fn read_text(path: &Path) -> Result<Option<String>> {
    let failed = || format!("cannot read {}", path.display());
    let mut bytes = Vec::new();
    match File::open(path) {
        // A link to nowhere is an error, since the rules that the link stands for would be skipped.
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        file => file
            .and_then(|it| it.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
            .with_context(failed)?,
    };
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "{} is larger than 1 MiB", path.display());
    let text = encoding::decode(&bytes);
    text.map(Some).with_context(|| format!("{} is not UTF-8 text", path.display()))
}

/// As in Docker, the Dockerfile's own rules take the place of the context's.
fn read_rules(dockerfile: &Path, root: &Path) -> Result<IgnoreRules> {
    let own = dockerfile.with_added_extension("dockerignore");
    for path in [own, root.join(".dockerignore"), root.join(".containerignore")] {
        if let Some(text) = read_text(&path)? {
            return IgnoreRules::parse(&text).with_context(|| path.display().to_string());
        }
    }
    Ok(IgnoreRules::default())
}

struct Selection<'a> {
    root: &'a Path,
    rules: &'a IgnoreRules,
    keep: &'a dyn Fn(&Path) -> bool,
    sources: Vec<Pattern>,
    /// By their paths in the context.
    files: BTreeMap<PathBuf, Metadata>,
    bytes: u64,
    /// A source is a link, or is behind one. Buildah follows that link, within the context.
    has_link_on_the_way: bool,
}

impl<'a> Selection<'a> {
    fn of<'s>(
        root: &'a Path,
        rules: &'a IgnoreRules,
        keep: &'a dyn Fn(&Path) -> bool,
        sources: impl IntoIterator<Item = &'s str>,
    ) -> Result<Self> {
        let sources = sources.into_iter().map(Pattern::parse).collect::<Result<_>>()?;
        let mut selection = Self {
            root,
            rules,
            keep,
            sources,
            files: BTreeMap::new(),
            bytes: 0,
            has_link_on_the_way: false,
        };
        selection.visit(Path::new(""))?;
        Ok(selection)
    }

    /// Follows no link.
    fn visit(&mut self, folder: &Path) -> Result<()> {
        let outside = self.root.join(folder);
        let failed = || format!("cannot read {}", outside.display());
        for entry in fs::read_dir(&outside).with_context(failed)? {
            let entry = entry.with_context(failed)?;
            let path = folder.join(entry.file_name());
            let name = path.to_string_lossy();
            let is_wanted = self.sources.iter().any(|source| source.covers(&name));
            let leads_to_source = self.sources.iter().any(|source| source.may_match_inside(&name));
            let is_ignored = self.rules.ignores(&name);
            let is_closed = is_ignored && !self.rules.may_except_inside(&name);
            if !(is_wanted || leads_to_source) || is_closed || !(self.keep)(&entry.path()) {
                continue;
            }
            let found = entry.metadata().with_context(failed)?;
            if found.is_dir() {
                self.visit(&path)?;
            }
            if is_ignored {
                continue;
            }
            self.has_link_on_the_way |= found.is_symlink()
                && (leads_to_source || self.sources.iter().any(|source| source.matches(&name)));
            if is_wanted {
                self.add(path, found)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: PathBuf, found: Metadata) -> Result<()> {
        if !(found.is_file() || found.is_dir() || found.is_symlink()) {
            output::note(&format!("{} is a special file, and is left out.", path.display()));
            return Ok(());
        }
        self.bytes += if found.is_file() { found.len() } else { 0 };
        self.files.insert(path, found);
        if self.bytes <= MAX_SIZE.bytes() && self.files.len() <= MAX_FILES {
            return Ok(());
        }
        let mut weights = BTreeMap::<_, u64>::new();
        for (path, found) in &self.files {
            let weight = if self.files.len() > MAX_FILES { 1 } else { found.len() };
            *weights.entry(path.iter().next().unwrap_or_default()).or_default() += weight;
        }
        let (largest, _) =
            weights.into_iter().max_by_key(|(_, weight)| *weight).unwrap_or_default();
        bail!(
            "the context has more than {MAX_SIZE} or {MAX_FILES} files, and {} is its largest part. List what \
             the build does not need in {}",
            largest.display(),
            self.root.join(".dockerignore").display()
        )
    }

    /// A pattern may match nothing.
    fn lacks(&self, source: &str) -> bool {
        let is_found = |pattern: Pattern| {
            pattern.is_top()
                || self.files.keys().any(|path| pattern.covers(&path.to_string_lossy()))
        };
        !source.contains(['*', '?', '[']) && !Pattern::parse(source).is_ok_and(is_found)
    }

    fn write(&self) -> Result<File> {
        let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
        for (path, found) in &self.files {
            let outside = self.root.join(path);
            append(&mut tar, &outside, path, found)
                .with_context(|| format!("cannot read {}", outside.display()))?;
        }
        Ok(tar.into_inner()?.into_inner()?)
    }
}

fn append(
    tar: &mut tar::Builder<BufWriter<File>>,
    outside: &Path,
    path: &Path,
    found: &Metadata,
) -> Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata_in_mode(found, HeaderMode::Deterministic);
    header.set_mode(found.mode() & 0o777);
    if found.is_symlink() {
        return Ok(tar.append_link(&mut header, path, fs::read_link(outside)?)?);
    } else if found.is_dir() {
        return Ok(tar.append_data(&mut header, path, io::empty())?);
    }
    let file = File::open(outside)?;
    let is_same = file.metadata()?.ino() == found.ino();
    let mut content = file.take(found.len());
    if is_same {
        tar.append_data(&mut header, path, &mut content)?;
    }
    ensure!(is_same && content.limit() == 0, "the file changed while it was read");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{io::Seek, process::Command};

    use super::*;

    /// Packs `app/Dockerfile` after `script` has run beside it.
    fn packed(dockerfile: &str, script: &str) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        let app = folder.path().join("app");
        fs::create_dir(&app).unwrap();
        fs::write(app.join("Dockerfile"), format!("FROM scratch\n{dockerfile}")).unwrap();
        assert!(
            Command::new("sh").args(["-ec", script]).current_dir(app).status().unwrap().success()
        );
        let dockerfile = Some("app/Dockerfile".to_owned());
        let mut file =
            pack(&mut Definition { dockerfile, ..Definition::default() }, folder.path(), &|_| {
                true
            })?;
        let mut bytes = Vec::new();
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn names(tar: &[u8]) -> String {
        let mut archive = tar::Archive::new(tar);
        let name =
            |entry: io::Result<tar::Entry<_>>| entry.unwrap().path().unwrap().display().to_string();
        Vec::from_iter(archive.entries().unwrap().map(name)).join(" ")
    }

    #[test]
    fn only_what_is_copied_and_not_ignored_is_sent() {
        let files = "mkdir -p src/keys docs; touch a.json b.txt src/main src/keys/own src/keys/public docs/a
                     mkfifo src/pipe; printf '\\357\\273\\277src/keys\\r\\n!**/public\\r\\n' >.dockerignore";
        let tar = packed("COPY *.json *.none ./src/ /to/", files).unwrap();
        assert_eq!(names(&tar), "a.json src src/keys/public src/main");
        let later = format!("{files}; touch -d 2001-01-01 a.json; echo changed >b.txt");
        assert_eq!(packed("COPY *.json *.none ./src/ /to/", &later).unwrap(), tar);

        let own_rules = format!("{files}; printf '*\\n!b.txt' >Dockerfile.dockerignore");
        assert_eq!(names(&packed("COPY . /to", &own_rules).unwrap()), "b.txt");
        assert_eq!(names(&packed("", files).unwrap()), "");
    }

    #[test]
    fn a_link_is_sent_as_a_link_and_brings_nothing_that_is_outside_or_ignored() {
        let files = "mkdir ../out real; echo PRIVATE | tee ../out/key >.env; echo .env >.dockerignore; touch real/a
                     ln -s ../out out; ln -s $PWD/../out/key key; ln -s .env env; ln -s real alias";
        for copy in ["COPY . /to", "COPY out/key key env alias/a /to/"] {
            let tar = packed(copy, files).unwrap();
            assert_eq!(names(&tar), ".dockerignore Dockerfile alias env key out real real/a");
            assert!(!String::from_utf8_lossy(&tar).contains("PRIVATE"));
        }
    }

    #[test]
    fn what_cannot_be_sent_is_named() {
        for (dockerfile, script, words) in [
            ("COPY ../key /", "touch ../key", "\"../key\", which is ignored or is not in"),
            ("COPY .env /", "touch .env; echo .env >.dockerignore", "\".env\", which is ignored"),
            ("COPY . /", "ln -s gone .dockerignore", "cannot read"),
            ("COPY . /", "echo 'key[' >.dockerignore", "not a valid pattern"),
            ("COPY . /", "mkdir data; truncate -s 5G data/a", "data is its largest part"),
        ] {
            let error = format!("{:#}", packed(dockerfile, script).unwrap_err());
            assert!(error.contains(words), "{error}");
        }
    }
}
