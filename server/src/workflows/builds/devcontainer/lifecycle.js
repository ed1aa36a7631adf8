// ACTION. Runs a dev container's lifecycle commands.
//
// prebuild  In a template's build, over a copy of the checkout: the three commands that create.
// up        Once the repository is in place: all five commands, unless the container has been created.
// update    After the dependencies have changed: `updateContentCommand` and `postCreateCommand`.
// boot      The features' entry points.
// start     When a session starts in a container that has been created: the two commands that start.

import { spawn, spawnSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import {
  BUSYBOX,
  FOLDER,
  Failure,
  IMAGE,
  REPO,
  STATE,
  TOOLBOX,
  findAccount,
  loginVariables,
  main,
  readJson,
  variablesOf,
} from "./machine.js";

const CREATED = `${STATE}/created`;
// A command that starts may be a server, and never end. After this many seconds it is left running.
const START_PATIENCE = 120;
const ATTACH_PATIENCE = 10;
/** For all entry points together, since a boot has 45 seconds. */
const BOOT_PATIENCE = 25;
const MAX_SHOWN_BYTES = 1 << 20;

const { users, folder, volumes, entrypoints, hooks } = readJson(`${FOLDER}/lifecycle.json`);
const account = findAccount(users.remote);
let logs = 0;
/** The words before each command. */
let asUser = [];

const actions = {
  async prebuild() {
    makeVolumes();
    spawnSync(BUSYBOX, ["chown", "-hR", `${account.uid}:${account.gid}`, REPO]);
    becomeUser();
    await commitCopy();
    await create();
  },
  async up() {
    if (fs.existsSync(CREATED)) return;
    makeVolumes();
    becomeUser();
    await create();
    await start();
  },
  async update() {
    becomeUser();
    await runHook("updateContentCommand");
    await runHook("postCreateCommand");
  },
  async boot() {
    const deadline = within(BOOT_PATIENCE);
    takeImageVariables();
    for (const { origin, command } of entrypoints) {
      await run(`entrypoint of ${origin}`, command, { deadline }).catch((error) => console.log(error.message));
    }
  },
  async start() {
    if (!fs.existsSync(CREATED)) return;
    takeImageVariables();
    becomeUser();
    await start();
  },
};

main(() => {
  const action = process.argv[2];
  if (!Object.hasOwn(actions, action)) throw new Failure(`Give one of ${Object.keys(actions).join(", ")}`);
  return actions[action]();
});

function within(seconds) {
  return Date.now() + seconds * 1000;
}

/** For a program that the guest agent starts by itself, with no session's variables. */
function takeImageVariables() {
  Object.assign(process.env, loginVariables(findAccount("0")), variablesOf(readJson(IMAGE)));
}

/** Has all further commands run as the container's user. Debian's Node refuses to change its own user. */
function becomeUser() {
  if (process.getuid() !== 0 || account.uid === 0) return;
  const libraries = `${TOOLBOX}/usr/lib/x86_64-linux-gnu`;
  const setpriv = [`${libraries}/ld-linux-x86-64.so.2`, "--library-path", libraries, `${TOOLBOX}/usr/bin/setpriv`];
  asUser = [...setpriv, `--reuid=${account.uid}`, `--regid=${account.gid}`, `--groups=${account.groups}`, "--"];
  Object.assign(process.env, loginVariables(account));
}

/** Commands count on the folder of a volume, if only to change its owner. */
function makeVolumes() {
  for (const volume of volumes.filter((it) => !fs.existsSync(it))) {
    try {
      const first = fs.mkdirSync(volume, { recursive: true });
      spawnSync(BUSYBOX, ["chown", "-hR", `${account.uid}:${account.gid}`, first]);
    } catch (error) {
      console.log(`Cannot make a folder in place of the volume ${volume}: ${error.code}`);
    }
  }
}

/** Commands expect a git repository, and a run's clone then removes the files that its own commit lacks. */
async function commitCopy() {
  if (fs.existsSync(`${REPO}/.git`)) return;
  const identity = "-c user.name=Paddock -c user.email=build@paddock.invalid";
  const script = `cd ${REPO} && git -c init.defaultBranch=main init --quiet && git add --all --force &&
    git ${identity} commit --quiet --allow-empty --no-verify --no-gpg-sign --message 'Copy the checkout'`;
  await run("git init", script, { isAlone: true });
}

async function create() {
  for (const hook of ["onCreateCommand", "updateContentCommand", "postCreateCommand"]) {
    await runHook(hook);
  }
  fs.writeFileSync(CREATED, "");
}

async function start() {
  await runHook("postStartCommand", within(START_PATIENCE));
  // Such a command often needs an editor, and the work can go on without.
  await runHook("postAttachCommand", within(ATTACH_PATIENCE)).catch((error) => console.log(error.message));
}

/** An object's commands run side by side, and all of them end before a failure counts. */
async function runHook(hook, deadline) {
  for (const { origin, command } of hooks[hook]) {
    if (typeof command === "string" || Array.isArray(command)) {
      await run(`${hook} of ${origin}`, command, { deadline, isAlone: true });
      continue;
    }
    const named = Object.entries(command).map(([name, each]) =>
      run(`${hook} "${name}" of ${origin}`, each, { deadline }),
    );
    const failed = (await Promise.allSettled(named)).find(({ status }) => status === "rejected");
    if (failed) throw failed.reason;
  }
}

/** A string is for a shell, and an array is a program with its arguments. */
async function run(title, command, { deadline, isAlone = false }) {
  if (!command?.length) return;
  const shell = fs.existsSync("/bin/sh") ? "/bin/sh" : "sh";
  const [program, ...words] = asUser.concat(Array.isArray(command) ? command.map(String) : [shell, "-c", command]);
  // Output goes by way of a file if it would mix with another command's, or may outlast this program.
  const log = isAlone && !deadline ? undefined : path.join(STATE, `${process.getuid()}-${(logs += 1)}.log`);
  const output = log ? fs.openSync(log, "w") : "inherit";
  if (!log) console.log(`Running ${title}`);
  const cwd = fs.existsSync(folder) ? folder : REPO;
  const child = spawn(program, words, { cwd, stdio: ["ignore", output, output], detached: Boolean(deadline) });
  const ended = new Promise((resolve) => {
    child.on("error", (error) => resolve(`could not start: ${error.message}`));
    child.on("exit", (status, signal) => resolve(status !== 0 && `ended with ${signal ?? `status ${status}`}`));
  });
  const overdue = deadline ? [sleep(Math.max(0, deadline - Date.now()), null, { ref: false })] : [];
  const fault = await Promise.race([ended, ...overdue]);
  if (log) process.stdout.write(`Running ${title}\n${tail(log)}`);
  if (fault) throw new Failure(`${title} ${fault}`);
  if (fault === null) {
    child.unref();
    console.log(`${title} has not ended, and is left running. Its output is in ${log}`);
  }
}

function tail(file) {
  return spawnSync(BUSYBOX, ["tail", "-c", String(MAX_SHOWN_BYTES), file], { maxBuffer: 2 * MAX_SHOWN_BYTES }).stdout;
}
