//! Real tools in a guest, with no set-up, against registries that the proxy intercepts.

use paddock_tests::{TOOLS, Testbed};
use serde_json::json;

/// A page that any client can fetch, and its text.
pub const PAGE: &str = "https://www.origin.test/";
pub const TEXT: &str = "www.origin.test at 198.51.100.10";
/// What `mirror_tools.sh` has fetched, and what `publish.sh` has made.
pub const FILES: &str = "https://www.origin.test/files";

const PRESETS: &[&str] = &["apt", "npm", "pip", "cargo", "go", "maven"];

/// Points apt at the mirror, which is all that a guest needs.
pub const USE_MIRROR: &str = "rm -f /etc/apt/sources.list.d/*
    echo deb [trusted=yes] https://apt.origin.test/files/tools/debian ./ >/etc/apt/sources.list
    apt-get update -qq --error-on=any";

/// Creates the session `dev`, which reaches each mock registry through that registry's preset.
pub fn create_dev(bed: &Testbed, flags: &str) {
    let mut create = format!("paddock create dev --template dev --allow www.origin.test {flags}");
    let names = PRESETS.iter().map(|preset| (*preset, format!("{preset}.origin.test")));
    for (preset, name) in names.chain([("docker", "registry.origin.test:5000".to_owned())]) {
        let body = format!("-d '{}'", json!({"allow": [name]}));
        let (status, answer) =
            bed.api("$PADDOCK_TOKEN", "PUT", &format!("/v1/presets/{preset}"), &body);
        assert!(status < 300, "{answer}");
        create += &format!(" --preset {preset}");
    }
    bed.run(&create).ok();
    bed.write("publish.sh", include_str!("publish.sh"));
    bed.run("scp publish.sh dev@gateway: && ssh dev@gateway sh publish.sh").ok();
    bed.run("rsync -a dev@gateway:published/ www").ok();
    bed.run(&format!("ln -s {}/tools www/tools", env!("CARGO_TARGET_TMPDIR"))).ok();
}

pub fn apt_install(bed: &Testbed, packages: &str) {
    let install = format!("apt-get install -qq --no-install-recommends {packages}");
    bed.ssh("dev", &format!("sudo sh -ec '{USE_MIRROR}\n{install}'")).ok();
}

/// Runs each script in a folder of its own, and reports all that do not print what is expected.
#[track_caller]
pub fn assert_each_prints(bed: &Testbed, cases: &[(&str, &str)]) {
    let failures: Vec<_> = cases
        .iter()
        .map(|(script, expected)| {
            let start = format!("set -e; PAGE={PAGE} FILES={FILES}; cd $(mktemp -d); chmod 755 .");
            (bed.ssh("dev", &format!("{start}\n{script}")), expected)
        })
        .filter(|(outcome, expected)| outcome.status != 0 || !outcome.stdout.contains(*expected))
        .collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

/// The request was intercepted, so its client did trust the proxy's CA and not just the origin's.
#[track_caller]
pub fn assert_seen(bed: &Testbed, path: &str) {
    bed.event("dev", json!({"kind": "http", "path": path, "status": 200}));
}

#[test]
fn package_managers_download_through_their_presets() {
    let bed = Testbed::standin();
    bed.start_providers();
    create_dev(&bed, "--preset github --secret github");
    apt_install(&bed, "ruby");
    let unpack = format!(
        "cd /opt; for name in npm/pnpm npm/bun conda/deno; do
             sudo mkdir ${{name#*/}}; curl -sSf {FILES}/tools/$name.tar | sudo tar -xC ${{name#*/}}
         done
         sudo curl -sSfO {FILES}/tools/conda/uv; sudo chmod +x uv"
    );
    bed.ssh("dev", &unpack).ok();

    let npm = |install: &str| {
        let registry = "npm_config_registry=https://npm.origin.test/files/npm/";
        format!(
            "echo {{}} >package.json; {registry} {install} @scope/leaf; node -e 'require(\"@scope/leaf\")'"
        )
    };
    let pip = |install: &str| {
        let index = "--index-url https://pip.origin.test/files/simple";
        format!("{install} --target . {index} leaf; python3 -m leaf")
    };
    let cargo = "cargo init -q --name user; cargo add --registry mock leaf; cargo run -q";
    let index = "export CARGO_REGISTRIES_MOCK_INDEX=sparse+https://cargo.origin.test/files/crates/";
    let go = "go mod init user; GOSUMDB=off GOPROXY=https://go.origin.test/files/go go get example.test/leaf@v1.0.0";
    assert_each_prints(
        &bed,
        &[
            ("curl -sSf $PAGE", TEXT),
            ("wget -O- $PAGE", TEXT),
            ("git clone https://github.com/acme/web; cat web/notes.txt", "old"),
            (&npm("npm install"), "from npm"),
            (&npm("node /opt/pnpm/package/bin/pnpm.cjs add"), "from npm"),
            (&npm("/opt/bun/package/bin/bun add"), "from npm"),
            (&npm("sudo --preserve-env=npm_config_registry npm install"), "from npm"),
            (&pip("pip install"), "from pip"),
            (&pip("/opt/uv pip install"), "from pip"),
            (&pip("sudo -i /opt/uv --directory $PWD pip install"), "from pip"),
            (&format!("{index}; {cargo}"), "Hello, world!"),
            (&format!("{go}; cat go.sum"), "example.test/leaf v1.0.0"),
            ("ruby -r open-uri -e 'puts URI.open(ARGV[0]).read' $PAGE", TEXT),
            (
                "/opt/deno/bin/deno eval 'console.log(await (await fetch(Deno.args[0])).text())' $PAGE",
                TEXT,
            ),
        ],
    );
    for path in [
        "/files/tools/debian/./Packages",
        "/files/npm/leaf.tgz",
        "/files/simple/leaf/leaf-1-py3-none-any.whl",
        "/files/crates/leaf/1.0.0/download",
        "/files/go/example.test/leaf/@v/v1.0.0.zip",
    ] {
        assert_seen(&bed, path);
    }
}

const POM: &str = "<project><modelVersion>4.0.0</modelVersion><artifactId>user</artifactId>
    <parent><groupId>test</groupId><artifactId>leaf</artifactId><version>1</version><relativePath/></parent>
    <repositories><repository><id>central</id><url>https://maven.origin.test/files/maven</url></repository></repositories>
    </project>";

#[test]
fn maven_and_any_jdk_that_arrives_after_boot_trust_the_proxy() {
    let bed = Testbed::standin();
    create_dev(&bed, "");
    apt_install(&bed, "maven");
    bed.ssh("dev", &format!("curl -sSf {FILES}/tools/conda/jdk.tar | tar -x")).ok();

    let maven = |start: &str| {
        format!(
            "echo '{POM}' >pom.xml; {start} mvn --batch-mode -Dmaven.repo.local=$PWD/m2 validate"
        )
    };
    let java = "/workspace/jvm/bin/java /workspace/published/Fetch.java $PAGE";
    let keytool = "/workspace/jvm/bin/keytool -cacerts -storepass changeit";
    assert_each_prints(
        &bed,
        &[
            // Nothing is announced, and no variable is needed.
            (&format!("echo \"<$(env -i {java} 2>&1)>\""), &format!("<{TEXT}>")),
            (&maven(""), "BUILD SUCCESS"),
            (&maven("sudo"), "BUILD SUCCESS"),
            (&maven("JAVA_HOME=/workspace/jvm"), "BUILD SUCCESS"),
            (
                &format!(
                    "openssl req -x509 -newkey ed25519 -nodes -subj /CN=own -out own.crt -keyout own.key
                     {keytool} -importcert -noprompt -alias own -file own.crt; {java}; {keytool} -list -alias own"
                ),
                "trustedCertEntry",
            ),
            ("keytool -cacerts -storepass changeit -list", "paddock:0"),
        ],
    );
    assert_seen(&bed, "/files/maven/test/leaf/1/leaf-1.pom");
}

const PLAYWRIGHT: &str = r#"
    const [executablePath, url] = process.argv.slice(1);
    require("/workspace/playwright-core").chromium.launch({ executablePath }).then(async (browser) => {
        const page = await browser.newPage();
        await page.goto(url);
        console.log(await page.content());
        await browser.close();
    })"#;

#[test]
fn chromium_and_playwright_trust_the_proxy_for_every_user() {
    let bed = Testbed::standin();
    create_dev(&bed, "");
    apt_install(&bed, "chromium chromium-headless-shell");
    bed.run(&format!("rsync -a {TOOLS}/node_modules/playwright-core dev@gateway:")).ok();
    // Playwright unpacks its own headless shell, which reads none of Chromium's policies, in a home.
    bed.ssh("dev", "cp -rL /usr/lib/chromium ~/unpacked; sudo useradd --create-home later").ok();

    let dump = "--headless --no-sandbox --disable-gpu --dump-dom ${PAGE}browser";
    let shell = "/home/agent/unpacked/chromium-headless-shell";
    assert_each_prints(
        &bed,
        &[
            (&format!("chromium {dump}"), TEXT),
            (&format!("sudo -u later chromium {dump}"), TEXT),
            (&format!("HOME=$PWD {shell} {dump}"), TEXT),
            (&format!("node -e '{PLAYWRIGHT}' /usr/bin/chromium $PAGE"), TEXT),
            (&format!("node -e '{PLAYWRIGHT}' {shell} $PAGE"), TEXT),
            (&format!("sudo node -e '{PLAYWRIGHT}' {shell} $PAGE"), TEXT),
        ],
    );
    assert_seen(&bed, "/browser");
}
