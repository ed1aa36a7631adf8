//! Terminals that the image has no description of. Full-screen programs refuse to run on one of those.

use std::{collections::BTreeMap, path::Path};

use crate::toolbox;

/// Nearly every terminal of today understands what is written for this one.
const SUBSTITUTE: &str = "xterm-256color";
const FOLDERS: [&str; 4] =
    ["/etc/terminfo", "/lib/terminfo", "/usr/lib/terminfo", "/usr/share/terminfo"];
/// Parts of the names by which programs know that a terminal has 24-bit colour.
const TRUE_COLOUR: [&str; 6] = ["alacritty", "direct", "foot", "ghostty", "kitty", "wezterm"];

/// Sets `TERM` to `wanted` if the image or the toolbox describes that terminal, and else to a substitute.
pub fn set_terminal(env: &mut BTreeMap<String, String>, wanted: &str) {
    if wanted.is_empty() {
        return;
    }
    let mut own: Vec<String> = FOLDERS.map(String::from).into();
    own.extend(env.get("HOME").map(|home| format!("{home}/.terminfo")));
    own.extend(env.get("TERMINFO").cloned());
    own.extend(env.get("TERMINFO_DIRS").iter().flat_map(|list| list.split(':')).map(String::from));
    let lent = FOLDERS.map(|folder| format!("{}{folder}", toolbox::ROOT));

    let is_known = own.iter().chain(&lent).any(|folder| describes(folder, wanted));
    let term = if is_known { wanted } else { SUBSTITUTE };
    if !own.iter().any(|folder| describes(folder, term))
        && let Some(folder) = lent.iter().find(|folder| describes(folder, term))
    {
        // An empty entry stands for the system's own folders.
        *env.entry("TERMINFO_DIRS".to_owned()).or_default() += &format!(":{folder}");
    }
    if !is_known && TRUE_COLOUR.iter().any(|part| wanted.contains(part)) {
        env.entry("COLORTERM".to_owned()).or_insert("truecolor".to_owned());
    }
    env.insert("TERM".to_owned(), term.to_owned());
}

fn describes(folder: &str, term: &str) -> bool {
    let Some(initial) = term.get(..1) else { return false };
    !term.contains('/') && Path::new(folder).join(initial).join(term).is_file()
}
