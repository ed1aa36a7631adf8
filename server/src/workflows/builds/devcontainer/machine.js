// The guest's accounts, and the files in which a dev container keeps its settings.

import fs from "node:fs";

export const REPO = "/workspace/repo";
export const FOLDER = "/etc/paddock/devcontainer";
export const STATE = "/var/lib/paddock/devcontainer";
export const TOOLBOX = "/run/paddock/toolbox";
export const BUSYBOX = `${TOOLBOX}/usr/bin/busybox`;
/** The image's user, folder, variables and labels, which the guest agent applies to every command. */
export const IMAGE = "/etc/paddock/image.json";

/** A fault that its message explains, so that a stack would only bury the message. */
export class Failure extends Error {}

export async function main(work) {
  // The launcher has kept the image's options for its own Node away from this one.
  const options = process.env.IMAGE_NODE_OPTIONS;
  delete process.env.IMAGE_NODE_OPTIONS;
  if (options) process.env.NODE_OPTIONS = options;
  try {
    await work();
  } catch (error) {
    console.error(error instanceof Failure ? error.message : error);
    process.exitCode = 1;
  }
}

export function readJson(path) {
  return JSON.parse(fs.readFileSync(path, "utf8"));
}

export function variablesOf(image) {
  return Object.fromEntries((image.Env ?? []).map((line) => line.split(/=(.*)/s, 2)));
}

function table(path) {
  const text = fs.existsSync(path) ? fs.readFileSync(path, "utf8") : "";
  return text.split("\n").map((line) => line.split(":"));
}

/** Takes `NAME` or `UID`, with or without `:GROUP`. As in a container, a number needs no account. */
export function findAccount(user) {
  const [wanted, group] = user.split(":");
  const groups = table("/etc/group");
  const unlisted = /^\d+$/.test(wanted) ? [wanted, "x", wanted, wanted, "", "/tmp"] : undefined;
  const entry = table("/etc/passwd").find(([name, , uid]) => name === wanted || uid === wanted) ?? unlisted;
  if (!entry) return undefined;
  const [name, , uid, ownGid, , home, shell] = entry;
  const gid = Number(groups.find(([it]) => group && it === group)?.[2] ?? (/^\d+$/.test(group) ? group : ownGid));
  const others = groups.filter(([, , , members]) => members?.split(",").includes(name)).map(([, , id]) => Number(id));
  return { name, uid: Number(uid), gid, groups: [gid, ...others], home, shell: shell || "/bin/sh" };
}

export function loginVariables({ name, home, shell }) {
  return { HOME: home, USER: name, LOGNAME: name, SHELL: shell };
}

/**
 * Runs `work` while the user `agent` that Paddock has just added is gone. A feature that makes a user expects
 * the id 1000 to be free, or else takes whoever has that id for the container's user.
 */
export function withoutAddedUser(work) {
  const files = ["/etc/passwd", "/etc/group", "/etc/shadow"].filter((path) => fs.existsSync(path));
  const lines = files.map((path) => fs.readFileSync(path, "utf8").match(/^agent:.*\n(?![^])/m)?.[0]);
  const id = lines[0]?.match(/^agent:x:(\d+):\1::\/home\/agent:/)?.[1];
  const isUnused = id && lines.every(Boolean) && fs.readdirSync("/home/agent").length === 0;
  if (!isUnused) return work();

  files.forEach((path, index) => fs.truncateSync(path, fs.statSync(path).size - Buffer.byteLength(lines[index])));
  fs.rmdirSync("/home/agent");
  const result = work();
  if (!findAccount("agent")) {
    const taken = new Set([...table("/etc/passwd"), ...table("/etc/group")].map(([, , it]) => Number(it)));
    let free = Number(id);
    while (taken.has(free)) free += 1;
    files.forEach((path, index) => fs.appendFileSync(path, lines[index].replaceAll(id, free)));
    fs.mkdirSync("/home/agent", { recursive: true });
    fs.chownSync("/home/agent", free, free);
  }
  return result;
}
