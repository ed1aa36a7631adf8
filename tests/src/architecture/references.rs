//! Which module of a crate names something in which other.
//!
//! Names are resolved as the compiler resolves them, but with no types: a method call is no
//! reference, and a `use` inside a function counts for the function's whole module.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use syn::{
    Item, UseTree,
    visit::{self, Visit},
};

use super::source::{Crate, Location, Module, ModulePath};

/// At `location`, the module `from` names the module `to`, or an item that `to` defines or exports.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub from: ModulePath,
    pub to: ModulePath,
    pub location: Location,
}

/// A re-exported item counts both for the module that defines it and for those that export it.
pub fn references(krate: &Crate) -> BTreeSet<Reference> {
    let scopes: Scopes =
        krate.modules.iter().map(|(path, it)| (&path[..], Scope::of(it))).collect();
    let mut references = BTreeSet::new();
    for (from, module) in &krate.modules {
        for mention in &scopes[&from[..]].mentions {
            let mut search = Search { scopes: &scopes, exporters: Vec::new(), open: Vec::new() };
            let target = match search.resolve(from, &mention.path) {
                // Outside a `use`, a lone word is a variable, even if a module has the same name.
                Some(Target::Module(_)) if mention.path.len() == 1 => continue,
                Some(Target::Module(module) | Target::Item(module)) => Some(module),
                None => None,
            };
            for to in search.exporters.into_iter().chain(target).filter(|to| to != from) {
                let location = Location::new(&module.file, mention.span);
                references.insert(Reference { from: from.clone(), to: to.to_vec(), location });
            }
        }
    }
    references
}

type Scopes<'a> = BTreeMap<&'a [String], Scope>;

/// The names that one module has, and the paths that its code mentions.
#[derive(Default)]
struct Scope {
    defined: BTreeSet<String>,
    /// Words in a macro call that stands in place of an item. Any of them may name a new item.
    maybe_defined: BTreeSet<String>,
    imports: BTreeMap<String, Vec<String>>,
    globs: Vec<Vec<String>>,
    mentions: Vec<Mention>,
}

struct Mention {
    path: Vec<String>,
    span: Span,
}

impl Scope {
    fn of(module: &Module) -> Self {
        let mut scope = Self::default();
        for item in &module.items {
            scope.defined.extend(name_of(item).map(Ident::to_string));
            if let Item::Macro(call @ syn::ItemMacro { ident: None, .. }) = item {
                scope
                    .maybe_defined
                    .extend(call.mac.tokens.clone().into_iter().map(|it| it.to_string()));
            }
            scope.visit_item(item);
        }
        scope
    }

    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let extended = |name: &Ident| [prefix, &[name.to_string()]].concat();
        let (original, alias) = match tree {
            UseTree::Path(path) => return self.add_use(&extended(&path.ident), &path.tree),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(prefix, tree));
            }
            UseTree::Glob(glob) => {
                self.mentions
                    .push(Mention { path: prefix.to_vec(), span: glob.star_token.spans[0] });
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        let path = if original == "self" { prefix.to_vec() } else { extended(original) };
        let alias = if alias == "self" { path.last().unwrap().clone() } else { alias.to_string() };
        self.mentions.push(Mention { path: path.clone(), span: original.span() });
        self.imports.insert(alias, path);
    }

    /// Finds paths among the arguments of a macro or an attribute, which have no fixed grammar.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let mut colons = 0;
        for token in tokens {
            match &token {
                TokenTree::Ident(word) => match self.mentions.last_mut() {
                    Some(mention) if colons == 2 => mention.path.push(word.to_string()),
                    _ => self
                        .mentions
                        .push(Mention { path: vec![word.to_string()], span: word.span() }),
                },
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                // serde takes paths as strings, as in `with = "crate::duration"`.
                TokenTree::Literal(literal) => {
                    let text = literal.to_string();
                    let path = text.trim_matches('"').split("::").map(str::to_owned).collect();
                    if text.contains("::") {
                        self.mentions.push(Mention { path, span: literal.span() });
                    }
                }
                TokenTree::Punct(_) => {}
            }
            let is_colon = matches!(&token, TokenTree::Punct(it) if it.as_char() == ':');
            colons = if is_colon { colons + 1 } else { 0 };
        }
    }
}

impl Visit<'_> for Scope {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        self.mentions.push(Mention { path: names, span: path.segments[0].ident.span() });
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    fn visit_meta_list(&mut self, attribute: &syn::MetaList) {
        self.add_tokens(attribute.tokens.clone());
    }
}

fn name_of(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum Target<'a> {
    Module(&'a [String]),
    /// An item of this module.
    Item(&'a [String]),
}

/// The resolution of one path. `None` stands for another crate, a variable or a generic parameter.
struct Search<'a> {
    scopes: &'a Scopes<'a>,
    /// The modules whose `use` led on to the target.
    exporters: Vec<&'a [String]>,
    /// The look-ups under way, since imports may form a loop.
    open: Vec<(&'a [String], &'a str)>,
}

impl<'a> Search<'a> {
    fn resolve(&mut self, from: &'a [String], path: &'a [String]) -> Option<Target<'a>> {
        path.iter().try_fold(Target::Module(from), |target, name| match (target, name.as_str()) {
            (Target::Item(_), _) | (_, "self") => Some(target),
            (_, "crate") => Some(Target::Module(&[])),
            (Target::Module(module), "super") => Some(Target::Module(module.split_last()?.1)),
            (Target::Module(module), name) => self.look_up(module, name),
        })
    }

    fn look_up(&mut self, module: &'a [String], name: &'a str) -> Option<Target<'a>> {
        let child = [module, &[name.to_owned()]].concat();
        if let Some((child, _)) = self.scopes.get_key_value(&child[..]) {
            return Some(Target::Module(child));
        }
        let scope = &self.scopes[module];
        if scope.defined.contains(name) {
            return Some(Target::Item(module));
        }
        if self.open.contains(&(module, name)) {
            return None;
        }
        self.open.push((module, name));
        let imported = match scope.imports.get(name) {
            Some(path) => {
                self.exporters.push(module);
                self.resolve(module, path)
            }
            None => self
                .look_up_in_globs(module, name)
                .or(scope.maybe_defined.contains(name).then_some(Target::Item(module))),
        };
        self.open.pop();
        imported
    }

    fn look_up_in_globs(&mut self, module: &'a [String], name: &'a str) -> Option<Target<'a>> {
        self.scopes[module].globs.iter().find_map(|glob| match self.resolve(module, glob)? {
            Target::Module(source) => self.look_up(source, name),
            Target::Item(_) => None,
        })
    }
}

mod tests {
    use super::{super::source::Sources, *};

    /// The modules that `code` uses when it stands in the module `a`.
    fn used_by(code: &str) -> Vec<String> {
        let root =
            "mod a; mod b; mod ids { ids! { Id } } pub use b::inner::Exported; pub use ids::*;";
        let b = "pub mod inner { pub struct Exported; } pub fn f() {} pub use std::fmt::Write;";
        let sources = Sources::of(&[("src/lib.rs", root), ("src/a.rs", code), ("src/b/mod.rs", b)]);
        let used: BTreeSet<_> = references(&sources.parse_crate("src/lib.rs"))
            .into_iter()
            .filter(|reference| reference.from == ["a"] && !reference.to.is_empty())
            .map(|reference| reference.to.join("::"))
            .collect();
        used.into_iter().collect()
    }

    #[test]
    fn every_way_to_name_an_item_is_seen() {
        for code in [
            "use crate::b;",
            "use super::b::{self as other};",
            "use crate::b::*;",
            "use crate::b::Write;",
            "use super::*; fn g() { b::f() }",
            "fn g() { use crate::b::f; }",
            "fn g() { crate::b::f() }",
            "fn g() { println!(\"{:?}\", [super::b::f()]) }",
            "macro_rules! m { () => { $crate::b::f() } }",
            "struct S { #[serde(with = \"crate::b\")] field: u8 }",
        ] {
            assert_eq!(used_by(code), ["b"], "{code}");
        }
    }

    #[test]
    fn a_re_export_leads_to_the_definition() {
        assert_eq!(used_by("use crate::Exported;"), ["b::inner"]);
        assert_eq!(used_by("use super::*; struct S(Vec<Exported>);"), ["b::inner"]);
        assert_eq!(used_by("use crate::Id;"), ["ids"]);
    }

    #[test]
    fn tests_variables_and_other_crates_are_no_references() {
        for code in [
            "#[cfg(test)] mod tests { use crate::b; }",
            "#[cfg(test)] use crate::b;",
            "struct S; impl S { #[cfg(test)] fn g() { crate::b::f() } }",
            "use super::*; fn g(b: u8) -> u8 { b }",
            "use other::b::f; fn g() { b::f() }",
            "/// See [`crate::b`].\nfn g() {}",
        ] {
            assert_eq!(used_by(code), [""; 0], "{code}");
        }
    }
}
