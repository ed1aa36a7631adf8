// What every page shares: forms that call the API, and parts that keep themselves current.
//
// <form data-api="POST /v1/things/{name}"> sends its fields as JSON, with dots in their names for
// nesting. A field in braces goes in the path instead. Afterwards the page goes to `data-then`, or
// shows the answer's field `data-reveal`. An element with an id and `data-live` follows the server.

import { keepProof, request } from "./proof.js";

const REFRESH_MS = 2500;
const clock = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});
/** What the server last rendered for each live element. @type {Map<string, string>} */
const rendered = new Map();
/** Whether a form is on its way to another page, which a reload would call off. */
let isLeaving = false;

/** @typedef {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} Field */

/** @param {string} text @param {Element} [within] */
function notify(text, within = document.body) {
  const notice = /** @type {HTMLElement} */ (document.getElementById("notice"));
  // Behind an open dialog it could not be read.
  within.append(notice);
  notice.textContent = text;
  notice.showPopover();
}

/** Empty fields are left out. @param {Field} field @returns {unknown} */
function valueOf(field) {
  if (field instanceof HTMLInputElement && field.type === "checkbox") return field.checked;
  if (field.dataset.as === "text") return field.value;
  if (field.value.trim() === "") return undefined;
  if (field.dataset.as === "list") return field.value.trim().split(/[\s,]+/);
  if (field.dataset.as === "step") return [{ run: field.value }];
  return field.type === "number" ? Number(field.value) * Number(field.dataset.times ?? 1) : field.value;
}

/** @param {HTMLFormElement} form @returns {Record<string, any>} */
function bodyOf(form) {
  /** @type {Record<string, any>} */
  const body = {};
  for (const field of /** @type {NodeListOf<Field>} */ (form.querySelectorAll("[name]"))) {
    const [keys, value] = [field.name.split("."), valueOf(field)];
    const last = keys.pop() ?? "";
    if (value !== undefined) keys.reduce((parent, key) => (parent[key] ??= {}), body)[last] = value;
  }
  return body;
}

/** Takes the values that it uses out. @param {string} template @param {Record<string, any>} values */
function fill(template, values) {
  return template.replace(/\{(\w+)\}/g, (_, name) => {
    const value = encodeURIComponent(String(values[name]).trim());
    delete values[name];
    return value;
  });
}

/** @param {HTMLFormElement} form */
async function submit(form) {
  const [[method, path], body] = [(form.dataset.api ?? "").split(" "), bodyOf(form)];
  const url = fill(path, body);
  const response = await request(url, { method, body: method === "DELETE" ? null : JSON.stringify(body) });
  const answer = response.status === 204 ? {} : await response.json();
  if (!response.ok) throw new Error(answer.detail);
  if (form.dataset.then) return location.assign(fill(form.dataset.then, answer));
  form.closest("dialog")?.close();
  form.reset();
  if (form.dataset.reveal) {
    const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("reveal"));
    dialog.querySelector("pre")?.replaceChildren(answer[form.dataset.reveal]);
    dialog.showModal();
  }
  await refresh(form);
}

/** Whether replacing it would lose someone's typing, selection or place. @param {Element} element */
function isInUse(element) {
  const areas = [...element.querySelectorAll("textarea")];
  const selection = getSelection();
  return element.querySelector(":focus-visible, select:focus") !== null
    || areas.some((area) => area.value !== area.defaultValue)
    || (selection !== null && !selection.isCollapsed && element.contains(selection.anchorNode));
}

/** @param {Element} [cause] The form that has just been sent. */
async function refresh(cause) {
  const response = await request(location.href);
  if (response.redirected) return isLeaving ? undefined : location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const element of document.querySelectorAll("[data-live]")) {
    const newer = page.getElementById(element.id);
    const mayChange = element.contains(cause ?? null) || !isInUse(element);
    if (newer && mayChange && rendered.get(element.id) !== newer.innerHTML) {
      element.replaceChildren(...newer.childNodes);
      adopt(element);
    }
  }
}

/** @param {Element} element */
function adopt(element) {
  if (element.id) rendered.set(element.id, element.innerHTML);
  for (const time of element.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

async function stayCurrent() {
  const started = performance.now();
  // While the server restarts, the page stays as it is.
  if (!document.hidden) await refresh().catch(() => {});
  // A page that is slow to make is asked for less often.
  setTimeout(stayCurrent, REFRESH_MS + 4 * (performance.now() - started));
}

function markCurrentLinks() {
  for (const link of /** @type {NodeListOf<HTMLAnchorElement>} */ (document.querySelectorAll("aside nav a"))) {
    if (location.pathname.startsWith(link.pathname)) link.ariaCurrent = "page";
  }
  const here = new URLSearchParams(location.search);
  const tabs = [.../** @type {NodeListOf<HTMLAnchorElement>} */ (document.querySelectorAll(".tabs a"))];
  const view = (/** @type {string} */ path) => path.split("/").slice(3).join("/");
  const current = tabs.findLast((tab) => view(tab.pathname) === view(location.pathname)
    && [...new URLSearchParams(tab.search)].every(([name, value]) => here.get(name) === value));
  if (current) current.ariaCurrent = "page";
}

/** The code is in the fragment, so that no log or link preview gets it. */
function offerSignIn() {
  const form = document.getElementById("redeem");
  if (!(form instanceof HTMLFormElement) || !location.hash) return;
  form.code.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  form.hidden = false;
  document.getElementById("other-ways")?.remove();
  form.querySelector("button")?.focus();
}

/** The identity provider has sent the browser back, to a page that holds the proof. */
function finishSignIn() {
  const link = document.getElementById("signed-in");
  if (!(link instanceof HTMLAnchorElement) || !link.dataset.proof) return;
  keepProof(link.dataset.proof);
  location.replace(link.href);
}

document.addEventListener("submit", async (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  isLeaving = "then" in form.dataset;
  await submit(form).catch((error) => {
    isLeaving = false;
    notify(error.message, form.closest("dialog") ?? undefined);
  });
  form.ariaBusy = null;
});

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  const dialog = document.getElementById(target.dataset.open ?? "");
  if (dialog instanceof HTMLDialogElement) dialog.showModal();
  if ("close" in target.dataset) target.closest("dialog")?.close();
});

document.getElementById("team")?.addEventListener("change", ({ target }) => {
  document.cookie = `team=${/** @type {HTMLSelectElement} */ (target).value}; path=/; max-age=31536000; samesite=lax`;
  location.reload();
});

addEventListener("hashchange", offerSignIn);
offerSignIn();
finishSignIn();
markCurrentLinks();
document.querySelectorAll("[data-live]").forEach(adopt);
adopt(document.body);
if (rendered.size > 0) setTimeout(stayCurrent, REFRESH_MS);
