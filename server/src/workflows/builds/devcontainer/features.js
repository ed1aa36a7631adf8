// Installs a dev container's features. The reference CLI resolves, orders and fetches them, and writes each
// feature's options and install script. The CLI would then have Docker run those scripts. Here they run on
// the template's own disk.

import { spawnSync } from "node:child_process";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";

import { BUSYBOX, FOLDER, Failure, TOOLBOX, findAccount } from "./machine.js";
import { parseWithComments } from "./metadata.js";

const CLI = `${TOOLBOX}/opt/runtimes/share/devcontainer/devcontainer.js`;
const SCRATCH = "/tmp/dev-container-features";
/** Stands in for Docker, and links `staged` to the context of the first build, which holds the features. */
const DOCKER = `#!${BUSYBOX} sh
case $1 in
inspect) echo '[{"Config": {"User": "root"}, "Os": "linux", "Architecture": "amd64"}]' ;;
build)
    for context; do :; done
    [ -e ${SCRATCH}/staged ] || ${BUSYBOX} ln -s "$context" ${SCRATCH}/staged
    ;;
esac
`;

/** Returns an entry for each feature, and adds the features' variables to `variables`. */
export function installFeatures(config, configPath, users, variables) {
  if (Object.keys(config.features ?? {}).length === 0) return [];
  const staged = stage(config, path.join(FOLDER, "source", configPath));
  const builtIn = Object.entries({ _CONTAINER_USER: users.container, _REMOTE_USER: users.remote }).map(
    ([key, user]) => `${key}=${user}\n${key}_HOME=${findAccount(user)?.home ?? ""}\n`,
  );
  fs.writeFileSync(path.join(staged, "devcontainer-features.builtin.env"), builtIn.join(""));
  spawnSync(BUSYBOX, ["chmod", "-R", "755", SCRATCH]);

  // A feature's folder ends in its place in the order.
  const place = (name) => Number(name.match(/_(\d+)$/)?.[1]);
  const folders = fs.readdirSync(staged).filter((name) => place(name) >= 0);
  const entries = folders
    .sort((a, b) => place(a) - place(b))
    .map((name) => install(path.join(staged, name), variables));
  fs.rmSync(SCRATCH, { recursive: true });
  return entries;
}

/** Has the CLI fetch the features, and returns their folder. */
function stage({ features, overrideFeatureInstallOrder }, configFile) {
  if (!fs.existsSync(CLI)) {
    throw new Failure(
      "This host could not get the dev container CLI from npm, which features need. " +
        "Let the host reach npm, and run `paddock host prepare --refresh toolbox` there",
    );
  }
  const project =
    configFile.match(/^(.*?\/source(?:\/.*?)??)\/\.devcontainer(?:\/|\.json$)/)?.[1] ?? path.dirname(configFile);
  fs.mkdirSync(path.dirname(configFile), { recursive: true });
  cleanLocalFeatures(project);
  // The CLI takes only these two names.
  const name = path.basename(configFile).startsWith(".") ? ".devcontainer.json" : "devcontainer.json";
  const plain = path.join(path.dirname(configFile), name);
  fs.writeFileSync(plain, JSON.stringify({ image: "image", features, overrideFeatureInstallOrder }));

  // With a fresh list of advisories in its cache, the CLI asks for nothing that the file does not name.
  const cache = `${SCRATCH}/devcontainercli-${os.userInfo().username}`;
  fs.mkdirSync(cache, { recursive: true });
  fs.writeFileSync(`${cache}/control-manifest.json`, "{}");
  fs.writeFileSync(`${SCRATCH}/docker`, DOCKER, { mode: 0o755 });

  const options = ["--workspace-folder", project, "--config", plain, "--docker-path", `${SCRATCH}/docker`];
  const done = spawnSync(process.execPath, [CLI, "build", ...options, "--buildkit", "never"], {
    cwd: project,
    env: { ...process.env, TMPDIR: SCRATCH, NODE_OPTIONS: "" },
    encoding: "utf8",
    maxBuffer: 16 << 20,
  });
  const told = done.stderr.split("\n").filter((line) => !/^\s+at |Start: Run: |Stop \(|Files to omit|^$/.test(line));
  console.log(told.map((line) => line.replace(/^\[[^\]]*\] /, "")).join("\n"));
  if (done.status !== 0) throw new Failure("The features could not be fetched");
  return fs.realpathSync(`${SCRATCH}/staged`);
}

/** A checkout made on Windows has marks and line ends that a shell would trip over. */
function cleanLocalFeatures(project) {
  for (const name of fs.readdirSync(project, { recursive: true })) {
    const file = path.join(project, name);
    if (/\.(sh|json)$/.test(name) && fs.lstatSync(file).isFile()) {
      const bytes = fs.readFileSync(file, "latin1");
      fs.writeFileSync(file, bytes.replace(/^\xef\xbb\xbf/, "").replaceAll("\r\n", "\n"), "latin1");
    }
  }
}

function install(folder, variables) {
  const description = path.join(folder, "devcontainer-feature.json");
  if (!fs.existsSync(description)) {
    throw new Failure(
      `The feature ${path.basename(folder)} is in the format from before devcontainer-feature.json, which is not supported`,
    );
  }
  const { containerEnv = {}, ...feature } = parseWithComments(fs.readFileSync(description, "utf8"));
  for (const [name, value] of Object.entries(containerEnv)) {
    variables[name] = expand(String(value), variables);
  }
  const env = { ...process.env, ...variables };
  const done = spawnSync("sh", ["./devcontainer-features-install.sh"], { cwd: folder, env, stdio: ["ignore", 1, 2] });
  if (done.status !== 0) {
    throw new Failure(`The feature ${feature.id} ended with ${done.error ?? done.signal ?? `status ${done.status}`}`);
  }
  return { ...feature, origin: `the feature ${feature.id}` };
}

/** A feature's variables are expanded as a Dockerfile's `ENV` is. */
function expand(value, variables) {
  return value.replace(
    /\$(\w+)|\$\{(?:containerEnv:)?(\w+)(?::([-+])([^}]*))?\}/g,
    (_, bare, braced, operator, word) => {
      const present = variables[bare ?? braced] ?? "";
      if (operator === "+") return present && expand(word, variables);
      return present || expand(word ?? "", variables);
    },
  );
}
