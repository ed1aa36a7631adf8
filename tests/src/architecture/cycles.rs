//! Sibling modules use each other in one direction only, at every depth.
//!
//! The module `a` uses its sibling `b` if anything under `a` names anything under `b`.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
};

use super::{
    assert_none, is_covered,
    references::references,
    source::{Crate, Location, ModulePath, Sources},
};

/// For each module, the siblings that it uses, each with one place where it does so.
type Graph = BTreeMap<ModulePath, BTreeMap<ModulePath, Location>>;

/// Each module in the cycle, with the place where it uses the next.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Cycle(Vec<(ModulePath, Location)>);

impl fmt::Display for Cycle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for ((from, location), (to, _)) in self.0.iter().zip(self.0.iter().cycle().skip(1)) {
            writeln!(formatter, "{location}: {} uses {}", from.join("::"), to.join("::"))?;
        }
        Ok(())
    }
}

fn sibling_graph(krate: &Crate) -> Graph {
    let mut graph = Graph::new();
    for reference in references(krate) {
        // There is no such depth if one module contains the other.
        if let Some(depth) = reference.from.iter().zip(&reference.to).position(|(a, b)| a != b) {
            let used = graph.entry(reference.from[..=depth].to_vec()).or_default();
            used.entry(reference.to[..=depth].to_vec()).or_insert(reference.location);
        }
    }
    graph
}

/// A breadth-first search, since the shortest cycle is the easiest to understand.
fn shortest_cycle_through(graph: &Graph, start: &ModulePath) -> Option<Cycle> {
    let mut seen = BTreeSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((module, route)) = queue.pop_front() {
        for (next, location) in graph.get(module).into_iter().flatten() {
            let mut route = [&route[..], &[(module.clone(), location.clone())]].concat();
            if next == start {
                // The same cycle then reads the same, whichever module it was found from.
                let first = (0..route.len()).min_by_key(|&index| &route[index])?;
                route.rotate_left(first);
                return Some(Cycle(route));
            }
            if seen.insert(next) {
                queue.push_back((next, route));
            }
        }
    }
    None
}

fn cycles(krate: &Crate) -> BTreeSet<Cycle> {
    let graph = sibling_graph(krate);
    graph.keys().filter_map(|module| shortest_cycle_through(&graph, module)).collect()
}

#[test]
fn sibling_modules_form_no_cycle() {
    let sources = Sources::of_workspace();
    let roots = sources.crate_roots().filter(|root| is_covered(root));
    let found = roots.flat_map(|root| cycles(&sources.parse_crate(root)));
    assert_none("these modules use each other in a cycle", found);
}

mod tests {
    use super::*;

    fn cycles_in(root: &str) -> Vec<String> {
        let krate = Sources::of(&[("src/lib.rs", root)]).parse_crate("src/lib.rs");
        cycles(&krate).iter().map(Cycle::to_string).collect()
    }

    #[test]
    fn a_cycle_is_reported_once_with_a_place_for_each_edge() {
        let root = "mod top {
            mod a { mod deep { use crate::top::b; } }
            mod b { fn f() { super::c::g() } }
            mod c { use super::a::deep; fn g() {} }
            mod outside { use super::a; }
        }";
        let expected = "src/lib.rs:2: top::a uses top::b\n\
            src/lib.rs:3: top::b uses top::c\n\
            src/lib.rs:4: top::c uses top::a\n";
        assert_eq!(cycles_in(root), [expected]);
    }

    #[test]
    fn a_parents_re_export_hides_no_cycle() {
        let root =
            "pub use a::A; mod a { pub struct A(crate::b::B); } mod b { pub struct B(crate::A); }";
        assert_eq!(cycles_in(root).len(), 1);
    }

    #[test]
    fn a_diamond_and_a_parents_own_items_are_no_cycle() {
        let root = "struct App(a::A);
            mod a { use crate::{App, b, c}; pub struct A; }
            mod b { use crate::{App, d}; }
            mod c { use crate::d; }
            mod d { use crate::App; }";
        assert_eq!(cycles_in(root), [""; 0]);
    }
}
