// A dev container's settings. They come from the image's label, then from each feature, and last from
// devcontainer.json. Each of those is an entry: `{ origin, ...keys }`.

import path from "node:path";

import { REPO } from "./machine.js";

export const HOOKS = [
  "onCreateCommand",
  "updateContentCommand",
  "postCreateCommand",
  "postStartCommand",
  "postAttachCommand",
];
const VARIABLE = /\$\{(\w+)(?::([^:}]*)(?::([^}]*))?)?\}/g;

export function parseWithComments(text) {
  const drop = (source, pattern) => source.replace(pattern, (match) => (match.startsWith('"') ? match : " "));
  const bare = drop(text, /"(?:\\.|[^"\\])*"|\/\/.*|\/\*[^]*?\*\/|^\uFEFF/g);
  return JSON.parse(drop(bare, /"(?:\\.|[^"\\])*"|,(?=\s*[}\]])/g));
}

export function entriesOfImage(image) {
  const label = image.Labels?.["devcontainer.metadata"];
  try {
    const entries = [JSON.parse(label || "[]")].flat().filter((entry) => entry && typeof entry === "object");
    return entries.map((entry) => ({ ...entry, origin: entry.id ?? "the image" }));
  } catch {
    console.log("Not used: the image's label devcontainer.metadata, which is not JSON");
    return [];
  }
}

/** The last entry that sets a key decides. */
export function last(entries, key) {
  return entries.findLast((entry) => entry[key])?.[key];
}

/** Fills in `${name:argument:default}` throughout a value. What `lookUp` does not know is left for a shell. */
export function substitute(value, lookUp) {
  if (typeof value === "string") {
    return value.replace(VARIABLE, (whole, ...parts) => lookUp(...parts.slice(0, 3)) ?? whole);
  } else if (Array.isArray(value)) {
    return value.map((item) => substitute(item, lookUp));
  } else if (value && typeof value === "object") {
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, substitute(item, lookUp)]));
  }
  return value;
}

/** The variables that are known before anything is installed. No variable of the person's machine is ever set. */
export function withLocalVariables(entry, folder) {
  const known = {
    localWorkspaceFolder: folder,
    containerWorkspaceFolder: folder,
    localWorkspaceFolderBasename: path.basename(folder),
    containerWorkspaceFolderBasename: path.basename(folder),
    devcontainerId: "paddock",
  };
  const lookUp = (name, argument, fallback) =>
    ["localEnv", "env"].includes(name) && argument ? (fallback ?? "") : new Map(Object.entries(known)).get(name);
  const filled = substitute(entry, lookUp);
  // A variable that only passes on one of the person's own is left unset, since some programs mind an empty one.
  for (const key of ["containerEnv", "remoteEnv"]) {
    for (const [name, value] of Object.entries(filled[key] ?? {})) {
      if (value === "" && entry[key][name] !== "") delete filled[key][name];
    }
  }
  return filled;
}

export function withContainerVariables(value, variables) {
  const lookUp = (name, argument, fallback) =>
    name === "containerEnv" && argument ? (variables[argument] ?? fallback ?? "") : undefined;
  return substitute(value, lookUp);
}

/** A mount as an object, from either of its forms. */
export function parseMount(mount) {
  const fields =
    typeof mount === "string" ? Object.fromEntries(mount.split(",").map((it) => it.trim().split("="))) : mount;
  return { type: fields.type ?? "volume", target: fields.target ?? fields.dst ?? fields.destination };
}

/**
 * The repository is always at the same place. Returns the project's folder in the repository, and the paths
 * at which the file expects the repository.
 */
export function locateWorkspace(config, configPath) {
  const project = path.join(REPO, configPath.match(/^(.*?)(?:^|\/)\.devcontainer(?:\/|\.json$)/)?.[1] ?? "");
  const { workspaceFolder, workspaceMount } = withLocalVariables(config, project);
  const usual = JSON.stringify(withLocalVariables(config, REPO)).match(/\/workspaces\/[\w.-]+/g) ?? [];
  const mounted = workspaceMount
    ? parseMount(workspaceMount).target
    : workspaceFolder?.match(/^\/workspaces\/[^/]+/)?.[0];
  const aliases = new Set([mounted ?? workspaceFolder, ...usual].filter(Boolean).map((it) => path.resolve("/", it)));
  const inside = mounted && workspaceFolder ? path.relative(mounted, workspaceFolder) : "";
  return { folder: inside && !inside.startsWith("..") ? path.join(REPO, inside) : project, aliases };
}
