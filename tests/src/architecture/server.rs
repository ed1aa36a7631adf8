//! The server's layers, as `docs/architecture.md` describes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::visit::Visit;

use super::{
    assert_none,
    references::references,
    source::{Crate, Module, Sources},
};

/// From the bottom up.
const LAYERS: [&str; 8] =
    ["error", "platform", "trail", "identity", "catalog", "sessions", "workflows", "entrances"];
/// The other modules of `entrances` are what these share, and what puts them together.
const ENTRANCES: [&str; 6] = ["api", "dashboard", "e2b", "gateway", "host_link", "previews"];

fn server() -> Crate {
    Sources::of_workspace().parse_crate("server/src/lib.rs")
}

/// The crate's root, which starts the server, is above every layer.
fn height(module: &[String]) -> usize {
    module.first().map_or(LAYERS.len(), |name| {
        let height = LAYERS.iter().position(|layer| layer == name);
        height.unwrap_or_else(|| panic!("the module {name} belongs inside one of {LAYERS:?}"))
    })
}

fn entrance(module: &[String]) -> Option<&String> {
    module.get(1).filter(|name| module[0] == "entrances" && ENTRANCES.contains(&name.as_str()))
}

fn references_where(krate: &Crate, is_wrong: fn(&[String], &[String]) -> bool) -> Vec<String> {
    let wrong = references(krate).into_iter().filter(|it| is_wrong(&it.from, &it.to));
    wrong.map(|it| format!("{} uses crate::{}", it.location, it.to.join("::"))).collect()
}

fn upward_references(krate: &Crate) -> Vec<String> {
    references_where(krate, |from, to| height(to) > height(from))
}

fn references_between_entrances(krate: &Crate) -> Vec<String> {
    references_where(krate, |from, to| {
        entrance(from).zip(entrance(to)).is_some_and(|(a, b)| a != b)
    })
}

/// A module's identifiers and literals, with those in the arguments of macros.
#[derive(Default)]
struct Words {
    identifiers: BTreeSet<String>,
    literals: Vec<String>,
}

impl Words {
    fn of(module: &Module) -> Self {
        let mut words = Self::default();
        module.items.iter().for_each(|item| words.visit_item(item));
        words
    }

    fn add_tokens(&mut self, tokens: TokenStream) {
        for token in tokens {
            match token {
                TokenTree::Ident(word) => self.visit_ident(&word),
                TokenTree::Literal(literal) => self.literals.push(literal.to_string()),
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                TokenTree::Punct(_) => {}
            }
        }
    }

    /// The tables that any literal writes, if that literal is SQL.
    fn written_tables(&self) -> BTreeSet<&str> {
        let mut tables = BTreeSet::new();
        for literal in &self.literals {
            let words = literal.split([' ', '\n', '"', '(', ')']).filter(|word| !word.is_empty());
            let words = Vec::from_iter(words);
            tables.extend((0..words.len()).filter_map(|start| match words[start..] {
                ["insert", "into", table, ..] | ["delete", "from", table, ..] => Some(table),
                ["update", table, "set", ..] | ["update", table, _, "set", ..] => Some(table),
                _ => None,
            }));
        }
        tables
    }
}

impl Visit<'_> for Words {
    fn visit_ident(&mut self, word: &Ident) {
        self.identifiers.insert(word.to_string());
    }

    fn visit_lit_str(&mut self, literal: &syn::LitStr) {
        self.literals.push(literal.value());
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }
}

fn entrances_with_sql(krate: &Crate) -> Vec<String> {
    let has_sql = |module: &&Module| {
        let Words { identifiers, .. } = Words::of(module);
        identifiers.contains("sqlx") || identifiers.contains("commit")
    };
    let entrances =
        krate.modules.iter().filter(|(path, _)| path.starts_with(&["entrances".into()]));
    entrances.map(|(_, it)| it).filter(has_sql).map(|it| it.file.display().to_string()).collect()
}

fn writers(krate: &Crate) -> BTreeMap<String, Vec<&Path>> {
    let mut writers: BTreeMap<String, Vec<&Path>> = BTreeMap::new();
    for module in krate.modules.values() {
        for table in Words::of(module).written_tables() {
            writers.entry(table.to_owned()).or_default().push(&module.file);
        }
    }
    writers
}

fn tables_with_several_writers(krate: &Crate) -> Vec<String> {
    let shared = writers(krate).into_iter().filter(|(_, files)| files.len() > 1);
    shared.map(|(table, files)| format!("{table}: {files:?}")).collect()
}

#[test]
fn each_layer_uses_only_the_layers_below_it() {
    assert_none("these reach up to a higher layer", upward_references(&server()));
}

#[test]
fn no_entrance_uses_another() {
    assert_none("these use another entrance", references_between_entrances(&server()));
}

#[test]
fn entrances_hold_no_sql() {
    assert_none("these have a query or a transaction", entrances_with_sql(&server()));
}

#[test]
fn each_table_has_one_module_that_writes_it() {
    let server = server();
    assert_eq!(writers(&server)["sessions"], [Path::new("server/src/sessions/store/rows.rs")]);
    assert_none("these tables have several writers", tables_with_several_writers(&server));
}

mod tests {
    use super::*;

    #[test]
    fn each_rule_finds_its_violation() {
        let root = r#"
            mod catalog {
                fn apply() { crate::sessions::revise() }
                fn rename() { query!("update sessions s set name = $1") }
            }
            mod sessions {
                pub fn revise() { query!("with old as (delete from sessions) select for update of hosts") }
            }
            mod entrances {
                mod http { pub struct Json; }
                mod api { use super::http::Json; pub fn list() { sqlx::query!("select 1") } }
                mod dashboard { fn page() { super::api::list() } }
            }"#;
        let krate = Sources::of(&[("src/lib.rs", root)]).parse_crate("src/lib.rs");
        assert_eq!(upward_references(&krate), ["src/lib.rs:3 uses crate::sessions"]);
        let between_entrances = references_between_entrances(&krate);
        assert_eq!(between_entrances, ["src/lib.rs:12 uses crate::entrances::api"]);
        assert_eq!(entrances_with_sql(&krate).len(), 1);
        let shared = tables_with_several_writers(&krate);
        assert_eq!(shared, [r#"sessions: ["src/lib.rs", "src/lib.rs"]"#]);
    }
}
