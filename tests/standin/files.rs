//! SFTP, scp, `paddock cp` and the file API.

use paddock_tests::{Testbed, eventually, quote};
use serde_json::{Value, json};

#[test]
fn every_kind_of_copy_works_in_an_image_that_has_none_of_them() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", "sudo rm -r /usr/bin/scp /usr/bin/sftp /usr/lib/openssh").ok();
    bed.run("touch empty; head -c 20M /dev/urandom >large").ok();
    for file in ["empty", "large"] {
        bed.every_kind_of_copy_keeps("s", file);
    }
    bed.event("s", json!({"kind": "ssh", "action": "sftp"}));
    bed.run("scp s@gateway:nothing .").fails_with(&["No such file"]);
}

#[test]
fn cp_takes_folders_as_cp_does() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.run(r#"mkdir -p tree/'a b'/empty && echo 1 >tree/$'odd\xff' && ln -s nowhere tree/link && install -m 755 ca.crt tree/run"#).ok();
    bed.run("paddock cp tree s: && paddock cp tree s:renamed && paddock cp tree/. s:flat/").ok();
    assert_eq!(
        bed.ssh("s", "mkfifo tree/pipe; ls -d */run; stat -c '%U %a' tree/run").ok(),
        "flat/run\nrenamed/run\ntree/run\nagent 755"
    );
    bed.run("mkdir into && paddock cp s:tree into && paddock cp s:/workspace/tree back && paddock cp s:tree/. back").ok();
    bed.run("diff -r --no-dereference tree into/tree && diff -r --no-dereference tree back && test -x back/run").ok();

    bed.run("paddock cp s:nothing x").fails_with(&["\"nothing\": No such file"]);
    bed.run("paddock cp nothing s:").fails_with(&["cannot read nothing"]);
    bed.run("paddock cp a b").fails_with(&["NAME:PATH"]);
    bed.run("head -c 30M /dev/zero >large; paddock cp large s:/etc")
        .fails_with(&["Permission denied"]);
    bed.run("paddock cp --user root ca.crt s:/etc && paddock cp s:/etc/ca.crt /dev/stdout | cmp - ca.crt").ok();
}

/// Makes a folder `tree` with all that a working folder can hold.
const AWKWARD_TREE: &str = "mkdir -p tree/sealed/deep; cd tree; echo 1 >sealed/deep/file; ln sealed/deep/file hard
    ln -s hard soft; mkfifo pipe; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"sealed/socket\")'
    truncate -s 2G holes; echo end >>holes; find . -exec touch -hd @1000000000 {} +; chmod -R a-w sealed; cd ..";
/// Each name with its type, mode, time and links, and whether any file takes much room.
const DESCRIBE: &str = "find . ! -type p ! -type s -printf '%p %y %m %Ts %l' \\( -type f -printf ' %n %s' -o -true \\) \
    -printf '\\n' | LC_ALL=C sort; du -sm .; cat hard; tail -c 4 holes";

#[test]
fn cp_keeps_links_holes_and_times_both_ways_and_names_the_special_files_that_it_skips() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let names_skipped = |said: String| {
        let has = |name| said.contains(&format!("skipped \"{name}\""));
        assert!(has("pipe") && has("sealed/socket"), "{said}");
    };
    bed.run(AWKWARD_TREE).ok();
    let original = bed.run(&format!("cd tree; {DESCRIBE}")).ok();
    for _ in 0..2 {
        names_skipped(bed.run("paddock cp tree/. s:copy 2>&1").ok());
        assert_eq!(bed.ssh("s", &format!("cd copy; test ! -e pipe && {DESCRIBE}")).ok(), original);
    }

    bed.ssh("s", AWKWARD_TREE).ok();
    // Without these capabilities, a read-only folder stops root as it does anyone.
    let as_user = "setpriv --bounding-set=-dac_override,-dac_read_search";
    for _ in 0..2 {
        names_skipped(bed.run(&format!("{as_user} paddock cp s:tree/. back 2>&1")).ok());
        assert_eq!(bed.run(&format!("cd back; test ! -e pipe; {DESCRIBE}")).ok(), original);
    }

    bed.run(
        "truncate -s 20M one; touch -d @1000000000 one; paddock cp one s:; paddock cp s:one two",
    )
    .ok();
    let look = "stat -c '%Y %s' one; [ $(stat -c %b one) -lt 64 ]";
    assert_eq!(bed.ssh("s", look).ok(), "1000000000 20971520");
    assert_eq!(bed.run("stat -c '%Y %s %b' two").ok(), "1000000000 20971520 0");
}

#[test]
fn cp_takes_a_tilde_for_the_home_folder() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.run("mkdir d into; echo 1 >d/f; paddock cp d/f 's:~/x'; paddock cp d 's:~'; paddock cp 's:~' into").ok();
    assert_eq!(bed.ssh("s", "cat ~/x ~/d/f; ls -A").ok(), "1\n1");
    assert_eq!(bed.run("ls into; cat into/home/x").ok(), "home\n1");
}

#[test]
fn cp_leaves_a_checkouts_git_folder_alone_and_widens_no_mode() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", "git init -q repo; cd repo; echo new | tee notes >.git/hooks/pre-commit").ok();
    bed.ssh("s", "mkdir -m 700 private").ok();
    bed.run("git init -q web; touch web/env; chmod 600 web/env").ok();
    let copied = bed.run("cd web; paddock cp s:repo/. . 2>&1").ok();
    assert!(copied.contains("left out ./.git"), "{copied}");
    for arguments in ["s:repo/.git .", "s:repo/notes .git/hooks/pre-commit"] {
        bed.run(&format!("cd web; paddock cp {arguments}")).fails_with(&["belongs to git"]);
    }
    assert_eq!(bed.run("test ! -e web/.git/hooks/pre-commit; cat web/notes").ok(), "new");

    bed.run("cd web; paddock cp s:private .; paddock cp s:repo/notes env").ok();
    bed.run("cd web; umask 077; paddock cp s:repo/notes masked").ok();
    assert_eq!(bed.run("cd web; stat -c %a private env masked | xargs").ok(), "700 600 600");
}

/// Makes a folder `tree` whose files hold "old".
const OLD_TREE: &str = "mkdir -p tree; echo old | tee tree/small >tree/large";
/// The names in `tree`, and the start of its large file.
const LOOK: &str = "ls -A tree | xargs; head -c 9 tree/large";
const UNHARMED: &str = "large small\nold";

#[test]
fn a_full_disk_on_either_side_leaves_each_file_whole_and_says_what_was_written() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let new_tree = "mkdir new; echo new >new/small; head -c 4M /dev/urandom >new/large";
    let small_disk = "mkdir disk; sudo mount -t tmpfs -o size=1M tmpfs disk";
    bed.run(new_tree).ok();
    bed.ssh("s", &format!("{new_tree}; {small_disk}; cd disk; {OLD_TREE}")).ok();

    bed.run("paddock cp new/large s:disk/tree").fails_with(&["No space left"]);
    bed.run("paddock cp new/. s:disk/tree").fails_with(&["\"large\": No space left"]);
    bed.run("tar -C new -cf new.tar small large").ok();
    let route = "/v1/sessions/s/files/archive?path=disk/tree";
    let (_, problem) = bed.api("$PADDOCK_TOKEN", "PUT", route, "-T new.tar");
    assert!(problem["detail"].as_str().unwrap().contains("after writing \"small\""), "{problem}");
    assert_eq!(bed.ssh("s", &format!("cd disk; {LOOK}")).ok(), UNHARMED);
    assert_eq!(bed.ssh("s", "cat disk/tree/small").ok(), "new");

    for (source, complaint) in [("new/large", "was not changed"), ("new/.", "\"large\"")] {
        let script = format!(
            "mount -t tmpfs -o size=1M tmpfs disk; cd disk; {OLD_TREE}
             paddock cp s:{source} tree 2>../complaint && exit 1; {LOOK}"
        );
        let seen = bed.run(&format!("mkdir -p disk; unshare --mount sh -c {}", quote(&script)));
        assert_eq!(seen.ok(), UNHARMED);
        let said = bed.read("complaint");
        assert!(said.contains("No space left") && said.contains(complaint), "{said}");
    }
}

#[test]
fn a_copy_that_is_killed_or_cut_off_leaves_the_old_file_and_no_draft() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.run(OLD_TREE).ok();
    bed.ssh("s", &format!("{OLD_TREE}; mkdir new; truncate -s 100G new/large")).ok();
    for (source, signal, complaint) in [
        ("new/.", "KILL", ""),
        ("new/large", "KILL", ""),
        ("new/.", "TERM", "no file was changed"),
        ("new/large", "TERM", "was not changed"),
    ] {
        bed.background("copy", &format!("paddock cp s:{source} tree"));
        bed.wait_until("ls -l /proc/$(cat copy.pid)/fd | grep /tree/");
        bed.run(&format!("kill -{signal} $(cat copy.pid)")).ok();
        bed.wait_until("! test -e /proc/$(cat copy.pid)/fd/1");
        assert_eq!(bed.run(LOOK).ok(), UNHARMED);
        assert!(bed.read("copy.log").contains(complaint), "{}", bed.read("copy.log"));
        bed.run("rm copy.pid copy.log").ok();
    }

    bed.run("mkfifo endless; head -c 1M /dev/urandom >large; tar -cf large.tar large").ok();
    let route = r#""$PADDOCK_URL/v1/sessions/s/files/archive?path=tree""#;
    let curl = format!(r#"curl -sS -H "Authorization: Bearer $PADDOCK_TOKEN" {route}"#);
    bed.background("upload", &format!("{curl} -T . <>endless"));
    bed.run("head -c 300K large.tar >endless").ok();
    bed.wait_until("[ $(ssh s@gateway ls -A tree | wc -l) = 3 ]");
    bed.run("kill -KILL $(cat upload.pid)").ok();
    eventually(|| bed.ssh("s", LOOK).ok(), |seen| seen == UNHARMED);
}

#[test]
fn a_stream_is_written_to_and_a_regular_file_anywhere_is_replaced() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.ssh("s", "echo new >f").ok();
    let in_memory = "mount -t tmpfs tmpfs /dev/shm; echo old >/dev/shm/old
        paddock cp s:f /dev/shm/old; paddock cp s:f /dev/shm/fresh; cat /dev/shm/*";
    for (script, expected) in [
        (&format!("unshare --mount sh -ec {}", quote(in_memory))[..], "new\nnew"),
        ("echo old >log; paddock cp s:f /dev/stdout >>log; cat log", "old\nnew"),
        ("paddock cp s:f /dev/fd/3 3>third; paddock cp s:f /dev/null; cat third", "new"),
        ("mkfifo pipe; cat pipe & paddock cp s:f pipe; wait; test -p pipe", "new"),
        ("mkdir real; ln -s real link; paddock cp s:f link/f; cat real/f", "new"),
    ] {
        assert_eq!(bed.run(script).ok(), expected, "{script}");
    }
}

#[test]
fn an_uploaded_tar_keeps_modes_times_and_links_also_over_an_earlier_copy() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    bed.run(
        "mkdir -p t/private; cd t; echo a >private/a; ln private/a hard; ln -s private/a soft
         truncate -s 1M sparse; chmod 700 private; chmod 750 hard; touch -d @1000000000 hard
         tar -Scf ../t.tar .; tar -cf ../out.tar --transform s,^,out/, sparse",
    )
    .ok();
    bed.ssh("s", "mkdir real; ln -s real link; ln -s /tmp real/out").ok();
    let put =
        |flags| bed.api("$PADDOCK_TOKEN", "PUT", "/v1/sessions/s/files/archive?path=link", flags);
    assert_eq!([put("-T t.tar").0, put("-T t.tar").0, put("-T out.tar").0], [204, 204, 409]);
    let look =
        "cd real; ls -A | xargs; stat -c %a private; stat -Lc '%a %h %Y' soft; wc -c <sparse";
    assert_eq!(
        bed.ssh("s", look).ok(),
        "hard out private soft sparse\n700\n750 2 1000000000\n1048576"
    );
}

#[test]
fn a_hostile_guest_cannot_write_outside_the_target() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let folder = json!({"path": "/../x", "kind": "folder", "size": 0, "mode": 0, "uid": 0, "gid": 0, "owner": "", "group": "", "modified_at": "2020-01-01T00:00:00Z"});
    bed.write(
        "liar",
        format!(
            "#!/bin/sh\ncase $* in *stat*) echo '{folder}';; *) cat /workspace/evil.tar;; esac"
        ),
    );
    bed.run("rsync --chmod=755 liar s@gateway: && ssh s@gateway sudo mount --bind liar /run/paddock/agent/paddock-guest").ok();
    bed.run("mkdir outside work; echo mine >outside/file; cd work; echo evil >file; ln -s $TESTBED/outside link; ln -s $TESTBED/outside/file alias; ln file hard").ok();
    for (make, refusal) in [
        ("tar -Pcf ../evil.tar --transform 's,^,../outside/,' file", Some("leads out")),
        ("tar -Pcf ../evil.tar --transform \"s,^,$TESTBED/outside/,\" file", Some("leads out")),
        (
            "tar -cf ../evil.tar link; tar -rf ../evil.tar --transform 's,^,link/,' file",
            Some("not in a folder"),
        ),
        (
            "tar -Pcf ../evil.tar --transform \"s,^file,$TESTBED/outside/file,RSh\" file hard",
            Some("not a file"),
        ),
        (
            "tar -cf ../evil.tar alias; tar -rf ../evil.tar --transform 's,file,alias,' --mode 4755 file",
            None,
        ),
    ] {
        bed.run(&format!("(cd work; {make}); rsync -I evil.tar s@gateway:; rm -rf copy")).ok();
        let copied = bed.run("paddock cp s:anything copy");
        match refusal {
            Some(words) => copied.fails_with(&[words]),
            None => drop(copied.ok()),
        }
        assert_eq!(bed.run("cat outside/*; find copy -perm /6000").ok(), "mine", "{make}");
    }
}

#[test]
fn the_api_lists_moves_removes_and_watches() {
    let bed = Testbed::shared();
    bed.create_session("s", "");
    let files = |method, rest: &str, flags: &str| {
        bed.api("$PADDOCK_TOKEN", method, &format!("/v1/sessions/s/files{rest}"), flags)
    };
    let curl =
        r#"curl -sSN -H "Authorization: Bearer $PADDOCK_TOKEN" "$PADDOCK_URL"/v1/sessions/s/files"#;
    bed.background("watch", &format!("{curl}'/changes?path=.&recursive=true'"));
    bed.wait_for_text("watch.log", "watching");

    for name in ["b", "a", "c"] {
        assert_eq!(files("PUT", &format!("/content?path=d/{name}&mode=600"), "-d old").0, 204);
    }
    let page = files("GET", "?path=d&limit=2", "").1;
    assert!(
        paddock_tests::matches(
            &page["items"][1],
            &json!({"path": "/workspace/d/b", "kind": "file", "size": 3, "mode": 0o600})
        ),
        "{page}"
    );
    assert_eq!(
        files("GET", &format!("?path=d&cursor={}", page["next_cursor"].as_str().unwrap()), "").1["items"]
            [0]["path"],
        "/workspace/d/c"
    );

    // An upload that breaks off leaves the old file, and nothing else.
    bed.run("mkfifo endless").ok();
    bed.background("upload", &format!("{curl}/content?path=d/a -T . <>endless"));
    bed.run("echo new >endless").ok();
    bed.wait_until("[ $(ssh s@gateway ls -A d | wc -l) = 4 ]");
    bed.run("kill $(cat upload.pid)").ok();
    eventually(|| bed.ssh("s", "ls -A d | xargs; cat d/a").ok(), |seen| seen == "a b c\nold");

    assert_eq!(files("POST", "/move?path=d/a", r#"-d '{"to": "moved"}'"#).0, 204);
    assert_eq!(files("GET", "/info?path=d/a", "").0, 404);
    assert_eq!(files("DELETE", "?path=d", "").1["code"], "file_error");
    assert_eq!(files("GET", "/content?path=/etc/shadow", "").1["code"], "permission_denied");
    assert_eq!(files("GET", "/content?path=/dev/zero", "").1["code"], "file_error");
    assert_eq!(files("GET", "/info?path=a%00b", "").0, 422);
    assert_eq!(files("DELETE", "?path=d&recursive=true", "").0, 204);

    let seen = bed.wait_for_text("watch.log", r#"{"change":"removed","path":"d"}"#);
    let seen: Vec<Value> = seen.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (change, path) in [("created", "d/c"), ("removed", "d/a"), ("created", "moved")] {
        assert!(seen.contains(&json!({"change": change, "path": path})), "{seen:?}");
    }
    bed.run("kill $(cat watch.pid)").ok();
    bed.wait_until("! ssh s@gateway pgrep -f 'too[l]'");
}
