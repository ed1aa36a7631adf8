//! Locales that the image lacks. With one of those, programs print warnings and fall back to ASCII.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path};

use crate::toolbox;

pub const DEFAULT: &str = "C.UTF-8";
/// Images with a glibc from before 2.35 may have only the second.
const SUBSTITUTES: [&str; 2] = [DEFAULT, "en_US.UTF-8"];
const FOLDER: &str = "/usr/lib/locale";
const MAX_ARCHIVE_NAMES_BYTES: u32 = 1 << 20;
/// Other variables that start with `LC_`, such as `LC_TERMINAL`, name no locale.
#[rustfmt::skip]
const VARIABLES: [&str; 14] = [
    "LANG", "LC_ALL", "LC_ADDRESS", "LC_COLLATE", "LC_CTYPE", "LC_IDENTIFICATION", "LC_MEASUREMENT",
    "LC_MESSAGES", "LC_MONETARY", "LC_NAME", "LC_NUMERIC", "LC_PAPER", "LC_TELEPHONE", "LC_TIME",
];

/// Puts a UTF-8 locale in place of each missing one, in the variables that `may_replace` accepts.
pub fn replace_missing(env: &mut BTreeMap<String, String>, may_replace: impl Fn(&str) -> bool) {
    if env.contains_key("LOCPATH") {
        return;
    }
    let folder = Path::new(FOLDER);
    let is_missing = |name: &&str| {
        may_replace(name) && env.get(*name).is_some_and(|locale| !is_installed(folder, locale))
    };
    let missing: Vec<&str> = VARIABLES.into_iter().filter(is_missing).collect();
    if missing.is_empty() {
        return;
    }
    let substitute = SUBSTITUTES.into_iter().find(|locale| is_installed(folder, locale));
    if substitute.is_none() {
        env.insert("LOCPATH".to_owned(), format!("{FOLDER}:{}{FOLDER}", toolbox::ROOT));
    }
    for name in missing {
        env.insert(name.to_owned(), substitute.unwrap_or(DEFAULT).to_owned());
    }
}

fn is_installed(folder: &Path, locale: &str) -> bool {
    let names = [locale.to_owned(), normalize(locale)];
    matches!(locale, "" | "C" | "POSIX")
        || names.iter().any(|name| folder.join(name).join("LC_CTYPE").exists())
        || archived_names(&folder.join("locale-archive")).is_some_and(|archived| {
            archived
                .split(|byte| *byte == 0)
                .any(|it| names.iter().any(|name| name.as_bytes() == it))
        })
}

/// glibc stores `de_DE.UTF-8@euro` as `de_DE.utf8@euro`.
fn normalize(locale: &str) -> String {
    let Some((language, rest)) = locale.split_once('.') else { return locale.to_owned() };
    let (codeset, modifier) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
    let codeset: String = codeset.chars().filter(char::is_ascii_alphanumeric).collect();
    format!("{language}.{}{modifier}", codeset.to_ascii_lowercase())
}

/// The names in glibc's archive, each with a NUL after it. The header's sixth and seventh numbers
/// give their offset and length.
fn archived_names(archive: &Path) -> Option<Vec<u8>> {
    let file = archive.is_file().then(|| File::open(archive))?.ok()?;
    let number = |index: u64| {
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, 4 * index).ok().map(|()| u32::from_ne_bytes(bytes))
    };
    let mut names = vec![0; number(6)?.min(MAX_ARCHIVE_NAMES_BYTES) as usize];
    file.read_exact_at(&mut names, number(5)?.into()).ok()?;
    Some(names)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_locale_is_found_however_its_codeset_is_spelt_and_a_damaged_archive_holds_none() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("sr_RS.utf8@latin")).unwrap();
        fs::write(folder.path().join("sr_RS.utf8@latin/LC_CTYPE"), "").unwrap();
        fs::write(folder.path().join("locale-archive"), [0xff; 40]).unwrap();
        for locale in ["sr_RS.UTF-8@latin", "sr_RS.utf8@latin", "POSIX"] {
            assert!(is_installed(folder.path(), locale), "{locale}");
        }
        for locale in ["sr_RS.UTF-8", "UTF-8", "de_DE.UTF-8"] {
            assert!(!is_installed(folder.path(), locale), "{locale}");
        }
    }
}
