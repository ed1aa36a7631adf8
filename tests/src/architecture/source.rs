//! The workspace's Rust files, and the modules that they form.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Span, TokenStream};
use syn::{Attribute, ImplItem, Item};

/// The text of Rust files, by their paths from the workspace's root.
pub struct Sources(BTreeMap<PathBuf, String>);

/// The names from a crate's root down to a module. The root's own path is empty.
pub type ModulePath = Vec<String>;

/// A library or a program, without its tests.
pub struct Crate {
    pub modules: BTreeMap<ModulePath, Module>,
}

pub struct Module {
    pub file: PathBuf,
    /// Leaves out child modules, and whatever only tests compile.
    pub items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub file: PathBuf,
    pub line: usize,
}

impl Sources {
    /// Every Rust file of every package, tests included.
    pub fn of_workspace() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let mut folders: Vec<_> =
            entries(root).filter(|folder| folder.join("Cargo.toml").exists()).collect();
        let mut files = BTreeMap::new();
        while let Some(folder) = folders.pop() {
            for path in entries(&folder) {
                if path.extension().is_some_and(|extension| extension == "rs") {
                    let text = fs::read_to_string(&path).unwrap();
                    files.insert(path.strip_prefix(root).unwrap().to_owned(), text);
                } else if path.is_dir() && !path.ends_with("node_modules") {
                    folders.push(path);
                }
            }
        }
        Self(files)
    }

    /// Made-up files, each a path and a text, with which a rule shows that it can fail.
    pub fn of(files: &[(&str, &str)]) -> Self {
        Self(files.iter().map(|&(path, text)| (path.into(), text.into())).collect())
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    pub fn crate_roots(&self) -> impl Iterator<Item = &Path> {
        self.paths().filter(|path| path.ends_with("src/lib.rs") || path.ends_with("src/main.rs"))
    }

    /// A whole file, with its tests and the arguments of its macros.
    pub fn tokens(&self, file: &Path) -> TokenStream {
        self.0[file].parse().unwrap_or_else(|error| panic!("{}: {error}", file.display()))
    }

    /// Follows the `mod` declarations from `root`, such as `server/src/lib.rs`.
    pub fn parse_crate(&self, root: impl AsRef<Path>) -> Crate {
        let root = root.as_ref();
        let mut modules = BTreeMap::new();
        let mut pending = vec![(ModulePath::new(), self.parse_module(root))];
        while let Some((path, Module { file, items: all_items })) = pending.pop() {
            let mut items = Vec::new();
            for item in all_items.into_iter().filter_map(without_tests) {
                let Item::Mod(child) = item else {
                    items.push(item);
                    continue;
                };
                let child_path = [&path[..], &[child.ident.to_string()]].concat();
                let child = match child.content {
                    Some((_, items)) => Module { file: file.clone(), items },
                    None => self.parse_module(&self.file_of(root, &child_path)),
                };
                pending.push((child_path, child));
            }
            modules.insert(path, Module { file, items });
        }
        Crate { modules }
    }

    fn parse_module(&self, file: &Path) -> Module {
        let syntax: syn::File = syn::parse2(self.tokens(file))
            .unwrap_or_else(|error| panic!("{}: {error}", Location::new(file, error.span())));
        Module { file: file.to_owned(), items: syntax.items }
    }

    fn file_of(&self, root: &Path, module: &[String]) -> PathBuf {
        let stem = root.with_file_name(module.join("/"));
        [stem.with_extension("rs"), stem.join("mod.rs")]
            .into_iter()
            .find(|file| self.0.contains_key(file))
            .unwrap_or_else(|| panic!("the module {} has no file", stem.display()))
    }
}

impl Location {
    pub fn new(file: &Path, span: Span) -> Self {
        Self { file: file.to_owned(), line: span.start().line }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.line)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn without_tests(mut item: Item) -> Option<Item> {
    let attributes = match &mut item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        Item::Impl(block) => {
            block.items.retain(|it| !matches!(it, ImplItem::Fn(it) if is_test_only(&it.attrs)));
            &block.attrs
        }
        _ => return Some(item),
    };
    (!is_test_only(attributes)).then_some(item)
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

#[test]
fn the_workspace_is_found_with_its_nested_modules() {
    let sources = Sources::of_workspace();
    assert!(sources.crate_roots().any(|root| root == "cli/src/main.rs"));
    let protocol = sources.parse_crate("protocol/src/lib.rs");
    let channel = &protocol.modules[&vec!["guest".to_owned(), "channel".to_owned()]];
    assert_eq!(channel.file, Path::new("protocol/src/guest/channel.rs"));
    assert!(!channel.items.is_empty());
}
