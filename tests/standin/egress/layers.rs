//! The proxy's modules use each other in one direction only.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

type Module = Vec<String>;

/// Each module's source without its tests, by its path below `egress`.
fn read_modules(folder: &Path, parent: &[String], into: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).expect("the source is there").flatten().map(|it| it.path()) {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, &[name]].concat() };
        match fs::read_to_string(&path) {
            Ok(source) => _ = into.insert(module, source.split("#[cfg(test)]").take(1).collect()),
            Err(_) => read_modules(&path, &module, into),
        }
    }
}

/// `a::{b, c::d}` gives `a::b` and `a::c::d`.
fn flatten(tree: &str) -> Vec<Module> {
    let mut paths = Vec::new();
    let mut path = Module::new();
    let mut group_starts = Vec::new();
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let words = piece.trim_end_matches(['{', '}', ',']).split("::").map(str::trim);
        path.extend(words.filter(|word| !word.is_empty()).map(str::to_owned));
        if piece.ends_with('{') {
            group_starts.push(path.len());
            continue;
        }
        let start = group_starts.last().copied().unwrap_or(0);
        paths.extend((path.len() > start).then(|| path.clone()));
        if piece.ends_with('}') {
            group_starts.pop();
        }
        path.truncate(group_starts.last().copied().unwrap_or(0));
    }
    paths
}

/// `None` for what is outside `egress`.
fn resolve(from: &[String], path: &[String]) -> Option<Module> {
    match (path.first()?.as_str(), &path[1..]) {
        ("crate", [egress, rest @ ..]) if egress == "egress" => Some(rest.to_vec()),
        ("self", rest) => Some([from, rest].concat()),
        ("super", rest) => Some([from.split_last()?.1, rest].concat()),
        _ => None,
    }
}

#[test]
fn no_module_of_the_egress_process_is_in_a_cycle() {
    let mut sources = BTreeMap::new();
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../agent-host/src/egress");
    read_modules(root.as_ref(), &[], &mut sources);
    let owner = |path: Module| {
        (0..=path.len())
            .rev()
            .map(|length| path[..length].to_vec())
            .find(|it| sources.contains_key(it))
    };
    let uses_of = |(module, source): (&Module, &String)| {
        let trees = source.split("use ").skip(1).filter_map(|rest| Some(rest.split_once(';')?.0));
        let used = trees.flat_map(flatten).filter_map(|path| owner(resolve(module, &path)?));
        (module.clone(), used.filter(|used| used != module).collect::<BTreeSet<_>>())
    };
    let mut left: BTreeMap<Module, BTreeSet<Module>> = sources.iter().map(uses_of).collect();
    assert!(left[&vec!["proxy".to_owned()]].contains(&vec!["http".to_owned()]), "{left:#?}");

    let is_bottom = |left: &BTreeMap<_, _>, uses: &BTreeSet<Module>| {
        !uses.iter().any(|it| left.contains_key(it))
    };
    while let Some((bottom, _)) = left.iter().find(|(_, uses)| is_bottom(&left, uses)) {
        left.remove(&bottom.clone());
    }
    assert!(left.is_empty(), "these are in a cycle, or use one: {left:#?}");
}
