//! The archive that an install is given. A guest says what the files hold, and the server packs them. So the
//! archive's digest covers all that the install sees, whatever that guest has made up.

use std::collections::BTreeMap;

use crate::error::{Result, RunError};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

#[derive(Default)]
pub struct Files<'a>(BTreeMap<&'a str, File<'a>>);

struct File<'a> {
    is_executable: bool,
    content: &'a [u8],
}

impl<'a> Files<'a> {
    /// Reads the output of `read.sh`: a line of size, mode and path for each file, an empty line, and then
    /// the contents.
    pub fn parse(output: &'a [u8]) -> Option<Self> {
        let mut lines = output.split(|byte| *byte == b'\n');
        let header = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()));
        let mut rest = output.get(header.iter().map(|line| line.len() + 1).sum::<usize>() + 1..)?;
        let mut files = Self::default();
        for line in header {
            let (size, line) = str::from_utf8(line).ok()?.split_once(' ')?;
            let (mode, path) = line.split_once(' ')?;
            let (content, after) = rest.split_at_checked(size.parse().ok()?)?;
            let is_executable = u32::from_str_radix(mode, 8).ok()? & 0o100 != 0;
            files.0.insert(path, File { is_executable, content });
            rest = after;
        }
        rest.is_empty().then_some(files)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn has_lfs_pointer(&self) -> bool {
        self.0.values().any(|file| file.content.starts_with(LFS_POINTER))
    }

    /// Cargo reads no manifest whose targets are missing. So each of `tracked` that a manifest needs gets a
    /// stand-in, which holds nothing of the real file.
    pub fn add_cargo_targets(&mut self, tracked: &'a [String]) {
        for path in tracked.iter().filter(|path| path.ends_with(".rs")) {
            let mut folders = path.rmatch_indices('/').map(|(at, _)| at + 1).chain([0]);
            let package = folders.find_map(|length| {
                let (folder, within) = path.split_at(length);
                Some((self.0.get(format!("{folder}Cargo.toml").as_str())?.content, within))
            });
            let Some((manifest, within)) = package else { continue };
            if is_cargo_target(&String::from_utf8_lossy(manifest), within) {
                let content = if within.ends_with("lib.rs") { "" } else { "fn main() {}\n" };
                let stand_in = File { is_executable: false, content: content.as_bytes() };
                self.0.entry(path).or_insert(stand_in);
            }
        }
    }

    /// The same files always give the same bytes.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let pack = || {
            let mut archive = tar::Builder::new(Vec::new());
            for (path, file) in &self.0 {
                let mut header = tar::Header::new_gnu();
                header.set_entry_type(tar::EntryType::Regular);
                header.set_size(file.content.len() as u64);
                header.set_mode(if file.is_executable { 0o755 } else { 0o644 });
                header.set_uid(0);
                header.set_gid(0);
                archive.append_data(&mut header, path, file.content)?;
            }
            archive.into_inner()
        };
        pack().map_err(|error| RunError::step_failed(format!("a file cannot be packed: {error}")))
    }
}

/// Tests, examples and benchmarks count only if the manifest names them, so that a new test keeps the cache.
fn is_cargo_target(manifest: &str, path: &str) -> bool {
    let names =
        |text: &str| ['"', '\''].iter().any(|it| manifest.contains(&format!("{it}{text}{it}")));
    let target = path.strip_suffix("/main.rs").or(path.strip_suffix(".rs")).unwrap_or(path);
    let is_found_by_cargo = match target.rsplit_once('/') {
        Some(("src/bin", _)) => true,
        Some(("tests" | "examples" | "benches", name)) => names(name),
        _ => ["src/lib.rs", "src/main.rs", "build.rs"].contains(&path),
    };
    is_found_by_cargo || names(path) || names(&format!("./{path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_archive_depends_on_names_contents_and_the_executable_bit_alone() {
        let pack = |output: &str| Files::parse(output.as_bytes()).unwrap().pack().unwrap();
        let archive = pack("2 644 a b\n1 755 c/d\n\n\n\nx");
        assert_eq!(archive, pack("1 700 c/d\n2 600 a b\n\nx\n\n"));
        for other in ["2 644 a b\n1 644 c/d\n\n\n\nx", "1 644 a b\n2 755 c/d\n\n\n\nx", "\n"] {
            assert_ne!(archive, pack(other), "{other:?}");
        }
    }

    #[test]
    fn output_that_does_not_add_up_or_leaves_the_folder_is_refused() {
        for output in ["", "2 644 a\n\nx", "1 644 a\n\nxy", "-1 644 a\n\n", "1 644 a\n"] {
            assert!(Files::parse(output.as_bytes()).is_none(), "{output:?}");
        }
        for output in ["0 644 ../a\n\n", "0 644 /etc/a\n\n"] {
            assert!(Files::parse(output.as_bytes()).unwrap().pack().is_err(), "{output:?}");
        }
    }

    #[test]
    fn only_the_targets_that_cargo_would_miss_get_stand_ins() {
        let manifest = "[[bench]]\nname = 'speed'\n[[test]]\nname = \"all\"\npath = \"it/all.rs\"";
        let output = format!("{} 644 a/Cargo.toml\n\n{manifest}", manifest.len());
        let needed = ["a/benches/speed/main.rs", "a/it/all.rs", "a/src/bin/x.rs", "a/src/lib.rs"];
        let others = ["a/src/parser.rs", "a/tests/new.rs", "b/src/lib.rs"];
        let tracked = Vec::from_iter(needed.into_iter().chain(others).map(String::from));
        let mut files = Files::parse(output.as_bytes()).unwrap();
        files.add_cargo_targets(&tracked);
        assert_eq!(Vec::from_iter(files.0.into_keys().skip(1)), needed);
    }
}
