//! A `let` binds one value. In `let (a, b) = (x, y)` the reader must pair names with values.
//!
//! The rule reads tokens and not syntax, so that it also sees inside macros such as `select!`.

use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use super::{
    assert_none, is_covered,
    source::{Location, Sources},
};

fn parallel_bindings(file: &Path, tokens: TokenStream) -> Vec<Location> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut found = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => found.extend(parallel_bindings(file, group.stream())),
            TokenTree::Ident(word) if word == "let" && is_parallel(&tokens[index + 1..]) => {
                found.push(Location::new(file, word.span()));
            }
            _ => {}
        }
    }
    found
}

/// `if let` and `let … else` test several values at once, and have no `;` after the tuple.
fn is_parallel(after_let: &[TokenTree]) -> bool {
    let (pattern, rest) = match after_let {
        [pattern, colon, _type, rest @ ..] if is_mark(colon, ':') => (pattern, rest),
        [pattern, rest @ ..] => (pattern, rest),
        [] => return false,
    };
    matches!(rest, [equals, value, end, ..]
        if is_tuple(pattern) && is_mark(equals, '=') && is_tuple(value) && is_mark(end, ';'))
}

fn is_tuple(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Parenthesis
        && group.stream().into_iter().any(|inner| is_mark(&inner, ',')))
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

#[test]
fn each_let_binds_one_value() {
    let sources = Sources::of_workspace();
    let files = sources.paths().filter(|file| is_covered(file));
    let found = files.flat_map(|file| parallel_bindings(file, sources.tokens(file)));
    assert_none("give each value a `let` of its own", found);
}

#[test]
fn only_a_tuple_that_is_made_to_be_taken_apart_is_found() {
    let code = "fn f() {
        let (a, b) = (1, 2);
        let (a, mut b): (u8, u8) = (1, 2);
        select! { _ = ready => { let (a, b) = (1, 2); } }
        let (a, b) = pair();
        let pair = (1, 2);
        let (a, b) = (1, 2).into();
        let (Some(a), Some(b)) = (x, y) else { return };
        if let (Some(a), 1) = (x, y) {}
    }";
    let found = parallel_bindings("f.rs".as_ref(), code.parse().unwrap());
    assert_eq!(found.iter().map(|location| location.line).collect::<Vec<_>>(), [2, 3, 4]);
}
