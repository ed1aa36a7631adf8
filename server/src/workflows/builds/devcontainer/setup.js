// CONFIG PATH USER. Turns an image into a dev container: installs its features, gives the image its user and
// variables, and writes down its lifecycle commands. CONFIG is the JSON of the file at PATH in the repository.
// USER, unless empty, replaces `remoteUser`.

import { spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";

import { installFeatures } from "./features.js";
import {
  BUSYBOX,
  FOLDER,
  Failure,
  IMAGE,
  REPO,
  STATE,
  findAccount,
  loginVariables,
  main,
  readJson,
  variablesOf,
  withoutAddedUser,
} from "./machine.js";
import {
  HOOKS,
  entriesOfImage,
  last,
  locateWorkspace,
  parseMount,
  withContainerVariables,
  withLocalVariables,
} from "./metadata.js";

const PROBE_FLAGS = { loginInteractiveShell: "-lic", loginShell: "-lc", interactiveShell: "-ic" };
const PROBE_LIMIT_MS = 30_000;
/** These describe one shell or one boot. */
const NOT_KEPT = /^(_|PWD|OLDPWD|SHLVL|HOSTNAME|TERM|PS\d|PROMPT_COMMAND|SSH_\w+|BASH_FUNC_.*)$/;

main(() => {
  const [configText, configPath, chosenUser] = process.argv.slice(2);
  const image = readJson(IMAGE);
  const written = JSON.parse(configText);
  const { folder, aliases } = locateWorkspace(written, configPath);
  const local = (entry) => withLocalVariables(entry, folder);
  const config = local({ ...written, origin: "devcontainer.json" });
  const inherited = entriesOfImage(image).map(local);

  const container = last([...inherited, config], "containerUser") || image.User || "root";
  const users = { container, remote: chosenUser || last([...inherited, config], "remoteUser") || container };
  const variables = { PATH: process.env.PATH, ...variablesOf(image) };
  const features = withoutAddedUser(() => installFeatures(config, configPath, users, variables)).map(local);
  const entries = [...inherited, ...features, config];
  [...inherited, ...features].forEach(nameWhatIsNotUsed);

  const account = findAccount(users.remote);
  if (!account) {
    throw new Failure(`The image has no user ${users.remote}. Add the user, or change \`remoteUser\``);
  }
  const resolve = (value) => withContainerVariables(value, { ...loginVariables(account), ...variables });
  entries.forEach((entry) => assign(variables, resolve(entry.containerEnv)));
  const remote = entries.map((entry) => resolve(entry.remoteEnv));
  const lifecycle = describeLifecycle(entries.map(resolve), users, folder);
  const probed = probe(account, last(entries, "userEnvProbe") ?? "loginInteractiveShell", variables);
  const pathBefore = variables.PATH;
  assign(variables, probed);
  remote.forEach((changes) => assign(variables, changes));
  variables.PATH = joinPaths(pathBefore, probed.PATH, variables.PATH ?? pathBefore);

  prepareFolders(account, aliases);
  fs.writeFileSync(`${FOLDER}/lifecycle.json`, JSON.stringify(lifecycle));
  if (lifecycle.entrypoints.length > 0) writeLauncher("/etc/paddock/start.d/devcontainer", "boot");
  const { postStartCommand, postAttachCommand } = lifecycle.hooks;
  if (postStartCommand.length + postAttachCommand.length > 0) writeLauncher(`${FOLDER}/start`, "start");
  const Env = Object.entries(variables).map(([name, value]) => `${name}=${value}`);
  fs.writeFileSync(IMAGE, JSON.stringify({ ...image, User: users.remote, WorkingDir: folder, Env }));
  fs.rmSync(`${FOLDER}/source`, { recursive: true, force: true });
  console.log(`Commands run as ${account.name}, in ${folder}`);
});

/** The guest agent runs such a file, if the file exists. */
function writeLauncher(file, action) {
  fs.mkdirSync(path.dirname(file), { recursive: true });
  fs.writeFileSync(file, `#!${BUSYBOX} sh\nexec ${FOLDER}/lifecycle ${action}\n`, { mode: 0o755 });
}

/** The server has named what devcontainer.json itself asks for in vain. */
function nameWhatIsNotUsed(entry) {
  for (const key of ["mounts", "forwardPorts", "hostRequirements"]) {
    if (Object.keys(entry[key] ?? {}).length > 0) console.log(`Not supported: \`${key}\` of ${entry.origin}`);
  }
}

/** Null removes a variable. */
function assign(variables, changes) {
  for (const [name, value] of Object.entries(changes ?? {})) {
    if (value === null) delete variables[name];
    else variables[name] = String(value);
  }
}

function describeLifecycle(entries, users, folder) {
  const listed = (key) => entries.filter((it) => it[key]).map((it) => ({ origin: it.origin, command: it[key] }));
  const mounts = entries.flatMap((entry) => entry.mounts ?? []).map(parseMount);
  return {
    users,
    folder,
    volumes: mounts.filter(({ type, target }) => type !== "bind" && target).map(({ target }) => target),
    entrypoints: listed("entrypoint"),
    hooks: Object.fromEntries(HOOKS.map((hook) => [hook, listed(hook)])),
  };
}

/** What the user's start-up files add to the variables, so that a command without a shell finds the same tools. */
function probe(account, kind, variables) {
  if (!Object.hasOwn(PROBE_FLAGS, kind)) return {};
  const env = { ...loginVariables(account), ...variables };
  const mark = "-- variables --";
  const script = `printf %s '${mark}'; ${BUSYBOX} cat /proc/self/environ; printf %s '${mark}'`;
  const { uid, gid } = account;
  const options = {
    uid,
    gid,
    env,
    cwd: "/",
    timeout: PROBE_LIMIT_MS,
    killSignal: "SIGKILL",
    stdio: ["ignore", "pipe", "ignore"],
  };
  const listing = spawnSync(account.shell, [PROBE_FLAGS[kind], script], options).stdout?.toString().split(mark)[1];
  if (listing === undefined) {
    console.log(`Not used: \`userEnvProbe\`, since the shell of ${account.name} did not list its variables`);
    return {};
  }
  const isAdded = ([name, value]) =>
    value !== undefined && !NOT_KEPT.test(name) && value !== (env[name] ?? process.env[name]);
  return Object.fromEntries(Object.entries(variablesOf({ Env: listing.split("\0") })).filter(isAdded));
}

/**
 * A login shell may have replaced the image's `PATH`, and `remoteEnv` knows nothing of the shell's. So the
 * result is the wanted path, with what the shell has added before and after.
 */
function joinPaths(before, probed = before, wanted) {
  const known = before.split(":");
  const fromShell = probed.split(":");
  const front = fromShell.slice(
    0,
    Math.max(
      0,
      fromShell.findIndex((folder) => known.includes(folder)),
    ),
  );
  const back = fromShell.filter((folder) => !known.includes(folder));
  const base = wanted === probed ? known : wanted.split(":");
  const start = Math.max(
    0,
    base.findIndex((folder) => known.includes(folder)),
  );
  return [...new Set([...base.slice(0, start), ...front, ...base.slice(start), ...back])].join(":");
}

function prepareFolders({ uid, gid }, aliases) {
  for (const folder of [REPO, STATE]) {
    fs.mkdirSync(folder, { recursive: true });
    spawnSync(BUSYBOX, ["chown", "-hR", `${uid}:${gid}`, folder]);
  }
  for (const alias of aliases) {
    if (`${alias}/`.startsWith(`${REPO}/`)) continue;
    try {
      if (fs.existsSync(alias)) fs.rmdirSync(alias);
      fs.mkdirSync(path.dirname(alias), { recursive: true });
      fs.symlinkSync(REPO, alias);
    } catch {
      console.log(`Not supported: a workspace at ${alias}, which holds other files. The repository is at ${REPO}`);
    }
  }
}
