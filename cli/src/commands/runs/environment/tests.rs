use std::{
    io::{Read, Seek},
    process::Command,
};

use super::*;

/// Holds the checkout `web`, and beside it the folder `private`.
struct Laptop(tempfile::TempDir);

impl Laptop {
    fn new(script: &str) -> Self {
        let laptop = Self(tempfile::tempdir().unwrap());
        let start = "mkdir private; echo 'FROM hunter2' | tee private/Dockerfile >private/devcontainer.json";
        let status = Command::new("sh").args(["-ec", start]).current_dir(&laptop.0).status();
        assert!(status.unwrap().success());
        git::git(laptop.0.path(), ["init", "--quiet", "web"]).unwrap();
        laptop.run(&format!("mkdir .devcontainer; {script}\ncommit"));
        laptop
    }

    fn run(&self, script: &str) {
        let commit = "commit() { git add -A; git -c user.name=a -c user.email=a@a.test commit -qm a --allow-empty; }";
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{commit}\n{script}")]).current_dir(self.0.path().join("web"));
        assert!(shell.status().unwrap().success(), "{script}");
    }

    fn open(&self, choice: &Choice) -> Result<Environment> {
        choice.open_in(&self.0.path().join("web")).map(Option::unwrap)
    }

    fn pack(&self, choice: &Choice, uncommitted: Uncommitted) -> Result<Packed> {
        self.open(choice)?.pack(uncommitted)
    }
}

fn dockerfile(path: &str) -> Choice {
    Choice { dockerfile: Some(path.to_owned()), ..Choice::default() }
}

fn devcontainer(path: &str) -> Choice {
    Choice { devcontainer: Some(path.to_owned()), ..Choice::default() }
}

fn bytes(tar: Option<File>) -> Vec<u8> {
    let mut tar = tar.unwrap();
    let mut bytes = Vec::new();
    tar.rewind().unwrap();
    tar.read_to_end(&mut bytes).unwrap();
    bytes
}

fn files(tar: Option<File>) -> String {
    let bytes = bytes(tar);
    let mut archive = tar::Archive::new(bytes.as_slice());
    let entries = archive.entries().unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.header().entry_type().is_file());
    Vec::from_iter(files.map(|entry| entry.path().unwrap().display().to_string())).join(" ")
}

#[test]
fn a_dockerfile_gets_no_ignored_file_and_no_change_that_is_left_here() {
    let laptop = Laptop::new(
        "printf 'FROM scratch\\nCOPY . /app' >Dockerfile; echo .env >.gitignore; echo old >a; ln -s a link",
    );
    let choice = dockerfile("Dockerfile");
    let clean = bytes(laptop.pack(&choice, Uncommitted::Leave).unwrap().context);
    laptop.run("rmdir .devcontainer; echo hunter2 | tee .env a staged >untracked; git add staged; ln -sf .env link");

    let left = laptop.pack(&choice, Uncommitted::Leave).unwrap();
    assert!(left.notes[0].contains(".env, a, link, staged, untracked"), "{:?}", left.notes);
    assert_eq!(left.definition.dockerfile.as_deref(), Some("Dockerfile"));
    assert!(bytes(left.context) == clean);
    let sent = laptop.pack(&choice, Uncommitted::Send).unwrap();
    assert_eq!(files(sent.context), ".gitignore Dockerfile a staged untracked");
    assert!(
        laptop.open(&choice).unwrap().notes().unwrap()[0].contains("copies the whole checkout")
    );

    laptop.run("printf 'FROM scratch\\nCOPY .env /' >Dockerfile");
    let error = laptop.pack(&choice, Uncommitted::Send).err().unwrap().to_string();
    assert!(error.contains("git ignores"), "{error}");
}

#[test]
fn the_file_is_found_in_each_usual_place_and_several_need_a_choice() {
    for path in [
        ".devcontainer/devcontainer.json",
        ".devcontainer.json",
        ".devcontainer/a/devcontainer.json",
    ] {
        let laptop = Laptop::new(&format!(
            r#"mkdir .devcontainer/a; printf '\357\273\277{{"image": "a",}} // b\r\n' >{path}"#
        ));
        for place in [".", path] {
            let definition = laptop.open(&devcontainer(place)).unwrap().definition;
            assert_eq!((definition.source(), definition.image.as_deref()), (path, Some("a")));
        }
    }
    let laptop = Laptop::new(
        r#"cd .devcontainer; mkdir a b; echo '{"image": "a"}' | tee a/devcontainer.json >b/devcontainer.json"#,
    );
    let error = laptop.open(&devcontainer(".")).err().unwrap().to_string();
    assert!(error.contains("several") && error.contains(".devcontainer/b"), "{error}");
    assert!(laptop.open(&devcontainer(".devcontainer/b")).is_ok());
}

#[test]
fn no_path_or_link_leads_out_of_the_checkout() {
    let laptop = Laptop::new(
        "ln -s ../private out; ln -s ../../private .devcontainer/out; ln -s out/Dockerfile Linked
         echo 'FROM scratch' >.devcontainer/Dockerfile; mkdir rules; echo 'FROM scratch' >rules/Dockerfile
         ln -s ../out/Dockerfile rules/.dockerignore",
    );
    let refuse = |choice: &Choice| {
        let error = format!("{:#}", laptop.pack(choice, Uncommitted::Send).err().unwrap());
        assert!(
            error.contains("leads out of the checkout") && !error.contains("hunter2"),
            "{error}"
        );
    };
    let context = Some("..".to_owned());
    for choice in [
        dockerfile("../private/Dockerfile"),
        dockerfile("Linked"),
        dockerfile("rules/Dockerfile"),
        Choice { context, ..dockerfile(".devcontainer/Dockerfile") },
        devcontainer("out"),
        devcontainer("."),
    ] {
        refuse(&choice);
    }
    for json in [
        r#"{"build": {"dockerfile": "../../private/Dockerfile"}}"#,
        r#"{"build": {"dockerfile": "Dockerfile", "context": "out"}}"#,
        r#"{"dockerFile": "Dockerfile", "context": "/etc"}"#,
        r#"{"image": "a", "features": {"./out": {}}}"#,
        r#"{"image": "a", "features": {"/etc": {}}}"#,
    ] {
        laptop.run(&format!("echo '{json}' >.devcontainer/devcontainer.json"));
        refuse(&devcontainer("."));
    }
}

#[test]
fn local_features_are_sent_with_those_that_they_need_and_remote_ones_name_their_servers() {
    let laptop = Laptop::new(
        r#"echo .env >.gitignore; cd .devcontainer; mkdir a b unused; touch a/.env unused/x devcontainer-lock.json
           echo '{"dependsOn": {"./b": {}},} // c' >a/devcontainer-feature.json
           echo '{"installsAfter": ["./a", "./gone"]}' >b/devcontainer-feature.json
           echo '{"image": "a", "postCreateCommand": ["npm", "ci"], "hostRequirements": {"cpus": 1, "memory": "4gb"},
                  "features": {"./a": {}, "r.test:5000/f/x:1": {}, "r.test:5000/f/y": {},
                               "https://t.test/devcontainer-feature-z.tgz": {}}}' >devcontainer.json"#,
    );
    let environment = laptop.open(&devcontainer(".")).unwrap();
    assert_eq!(
        files(environment.pack(Uncommitted::Leave).unwrap().features).replace(".devcontainer/", ""),
        "a/devcontainer-feature.json b/devcontainer-feature.json devcontainer-lock.json"
    );
    let needs = environment.needs().unwrap();
    assert_eq!(serde_json::json!(needs.allow), serde_json::json!(["t.test", "r.test:5000"]));
    assert_eq!(serde_json::json!(needs.presets), serde_json::json!(["github", "apt", "npm"]));
    let size = environment.size();
    assert_eq!((size.cpus, size.memory_mib.map(|it| it.0)), (None, Some(4096)));
}
