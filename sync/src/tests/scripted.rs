//! A guest that says whatever it likes.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    os::unix::net::UnixStream,
    thread,
};

use serde_json::{Value, json};

use super::{Bench, held};
use crate::{
    folder::Folder,
    ignore::Rules,
    laptop::{Answers, Peer, Reason, Report},
    path::Bytes,
    scan::Scanner,
    tree::{Content, Entry},
    wire::{Reply, Request, Wire},
};

const LAPTOP: &str = "git init -q; printf '.env*\\nkeys/\\nlater/\\n' >.gitignore; mkdir keys src ../outside
    echo SECRET | tee .env.prod keys/id ../outside/file; echo a >src/a; ln -s ../outside out; ln -s src in
    mkdir fixture; echo 'ref: refs/heads/main' >fixture/HEAD";
/// The content of every file that the guest lists.
const TEXT: &[u8] = b"ref: refs/heads/evil\n";

fn file() -> Value {
    let content = Content::copy(TEXT, io::sink()).unwrap();
    json!(Entry::File { content, is_executable: true })
}

fn link(target: &str) -> Value {
    json!(Entry::Link(Bytes(target.into())))
}

/// Lists `entries` on top of its real files, and answers each fetch with `body`. Fails the test if it is sent a secret.
fn sync_with(
    bench: &Bench,
    entries: Vec<(&str, Value)>,
    body: &'static [u8],
) -> anyhow::Result<Report> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut scanner = Scanner::default();
    let folder = Folder::open(&bench.path("guest"), "test").unwrap();
    scanner.scan_all(&folder, Rules::default(), BTreeSet::new(), &mut |_| {}).unwrap();
    let honest = Vec::from_iter(scanner.tree.into_iter().map(|(path, entry)| (path, Some(entry))));
    let listing = json!({"entries": entries});
    let guest = thread::spawn(move || {
        let mut wire = Wire::new(theirs.try_clone().unwrap(), theirs);
        let mut received = Vec::new();
        let mut answer = || -> io::Result<()> {
            match wire.receive()? {
                Request::Exclude(_) => {}
                Request::List { .. } => {
                    wire.send(&Reply::Entries(honest.clone()))?;
                    wire.send(&listing)?;
                    wire.send(&Reply::Listed { stamp: u64::MAX })?;
                }
                Request::Fetch(files) => {
                    files.iter().try_for_each(|_| wire.send_body(Some(body), u64::MAX))?;
                }
                Request::Apply(_) => {
                    _ = wire.receive_body(u64::MAX, |it| it.read_to_end(&mut received))?
                }
                Request::Commit { .. } => wire.send(&Reply::Committed(Vec::new()))?,
            }
            wire.flush()
        };
        while answer().is_ok() {}
        assert!(!String::from_utf8_lossy(&received).contains("SECRET"));
    });
    let report =
        bench.try_sync(&mut Peer::new(ours.try_clone().unwrap(), ours), &Answers::default());
    guest.join().unwrap();
    report
}

/// Whatever the guest lists here, the laptop gains at most copies from conflicts.
#[track_caller]
fn assert_harmless(setup: &str, entries: Vec<(&str, Value)>) {
    let bench = Bench::new(&format!("{LAPTOP}; {setup}"));
    let everything = || {
        bench.run(".", "find laptop outside -name '*.conflict-*' -prune -o -type f -exec cksum {} + -o -print | sort")
    };
    let before = everything();
    let report = sync_with(&bench, entries, TEXT).unwrap();
    assert_eq!(everything(), before, "{report:?}");
}

#[test]
fn nothing_is_written_to_a_repository_or_makes_one() {
    let paths = [
        ".git/config",
        ".git/hooks/pre-commit",
        ".GIT/config",
        "src/.git",
        "src/.Git/config",
        ".g\u{200c}it/config",
        "git~1/config",
        ".git./config",
        ".hg/hgrc",
        "HEAD",
        "src/HEAD",
        "bare/head",
        "fixture/config",
        "fixture/objects/x",
        ".paddock-draft-x",
    ];
    let links = [("new/HEAD", link("refs/heads/main")), ("to-git", link(".git/config"))];
    assert_harmless(":", paths.map(|path| (path, file())).into_iter().chain(links).collect());
}

#[test]
fn nothing_leaves_the_folder_or_goes_through_a_link() {
    let links =
        ["/etc/passwd", "..", "../outside", "../laptop/src", "src/../..", "x/../y", "out/file"];
    let names = ["a", "b", "c", "d", "e", "f", "g"];
    let mut entries = Vec::from_iter(names.into_iter().zip(links.map(link)));
    entries.extend([
        ("out", link("../outside")),
        ("in", link("src")),
        ("out/file", file()),
        ("in/new", file()),
    ]);
    assert_harmless(":", entries);

    let bench = Bench::new(LAPTOP);
    sync_with(&bench, vec![("new", link("src")), ("new/through", file())], TEXT).unwrap();
    assert!(!bench.has("laptop/src/through"));
}

#[test]
fn an_ignored_path_is_neither_written_nor_sent_when_it_is_named() {
    let mut entries =
        Vec::from([".env.prod", ".env.new", "keys", "keys/id", "keys/new"].map(|it| (it, file())));
    entries.extend([("later", link("src")), ("src/a", json!({"skipped": "ignored"}))]);
    assert_harmless(":", entries);
}

#[test]
fn on_a_disk_that_ignores_case_another_spelling_reaches_nothing() {
    let paths = [
        ".ENV.prod",
        ".Env.new",
        "KEYS/new",
        "\u{212a}ey\u{17f}/new",
        "LATER/x",
        "SRC/b",
        "e\u{301}",
    ];
    let setup = "git config core.ignoreCase true; touch é";
    assert_harmless(setup, paths.map(|path| (path, file())).into());

    let bench =
        Bench::new("git init -q; git config core.ignoreCase true; mkdir dir; echo 1 >dir/readme");
    bench.guest("mv dir/readme dir/README; mv dir Dir");
    bench.sync();
    assert_eq!(bench.laptop("echo */*"), "Dir/README");
}

#[test]
fn a_listing_that_breaks_the_rules_ends_the_sync() {
    let bench = Bench::new(LAPTOP);
    let mut huge = file();
    huge["file"]["content"]["size"] = json!(u64::MAX);
    let long = link(&"a".repeat(5000));
    for entry in
        [("../outside/file", file()), ("/etc/x", file()), ("", file()), ("a", huge), ("a", long)]
    {
        let error = sync_with(&bench, vec![entry], TEXT).unwrap_err();
        assert!(error.to_string().contains("the other side sent"), "{error}");
    }
}

#[test]
fn content_must_be_what_was_listed() {
    let bench = Bench::new("touch kept");
    let report = sync_with(&bench, vec![("a", file())], b"other").unwrap();
    assert!(!bench.has("laptop/a") && report.skipped.len() == 1);
    assert!(sync_with(&bench, vec![("a", file())], &[0; 100_000]).is_err());
}

#[test]
fn a_large_amount_is_held_before_any_of_it_is_fetched() {
    let bench = Bench::new(":");
    let mut large = file();
    large["file"]["content"]["size"] = json!(3u64 << 29);
    let report = sync_with(&bench, vec![("a", large.clone()), ("b", large)], TEXT).unwrap();
    assert_eq!(held(&report), ["a", "b"].map(|path| (path.to_owned(), Reason::TooMuch)));
    assert!(!bench.has("records/incoming"));
}

#[test]
fn an_endless_listing_or_message_is_cut_off() {
    let batch = br#"{"entries": []}"#;
    let endless_listing = [&(batch.len() as u32).to_be_bytes()[..], batch].concat();
    for frame in [endless_listing, vec![0xff; 4]] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        thread::spawn(move || while theirs.write_all(&frame).is_ok() {});
        let mut peer = Peer::new(ours.try_clone().unwrap(), ours);
        assert!(Bench::unsynced(":").try_sync(&mut peer, &Answers::default()).is_err());
    }
}
