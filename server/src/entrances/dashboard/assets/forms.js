// Forms that call the API.
//
// <form data-api="POST /v1/things/{name}"> sends its fields as JSON, with dots in their names for nesting. A field in
// braces goes in the path instead. The form's other attributes may also name a field in braces, or one of the answer's:
//
//   data-confirm                         A question that must be answered first
//   data-if-match, data-if-none-match    The request's precondition
//   data-done                            Says what was done
//   data-then                            The page to go to afterwards
//   data-reveal                          The answer's field that is shown once
//
// A <template> in the form holds the form that undoes it. There, a hidden field with no value takes the value that was
// sent or answered, and the answer's ETag is the precondition.

import { dropDraft, showConflict } from "./editors.js";
import { refresh, setLeaving } from "./live.js";
import { sayDone, sayOnNextPage, sayRefused } from "./notice.js";
import { request } from "./proof.js";

const PRECONDITION_FAILED = 412;

/** @typedef {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} Field */
/** @typedef {Record<string, any>} Values */

/** Empty fields are left out. @param {Field} field @returns {unknown} */
function valueOf(field) {
  if (field instanceof HTMLInputElement && field.type === "checkbox") return field.checked;
  if (field.dataset.as === "text") return field.value;
  if (field.value.trim() === "") return undefined;
  if (field.dataset.as === "list") return field.value.trim().split(/[\s,]+/);
  if (field.dataset.as === "step") return [{ run: field.value }];
  return field.type === "number" ? Number(field.value) * Number(field.dataset.times ?? 1) : field.value;
}

/** @param {HTMLFormElement} form @returns {Values} */
function valuesOf(form) {
  /** @type {Values} */
  const values = {};
  for (const field of /** @type {NodeListOf<Field>} */ (form.querySelectorAll("[name]"))) {
    const keys = field.name.split(".");
    const last = keys.pop() ?? "";
    const value = valueOf(field);
    if (value !== undefined) keys.reduce((parent, key) => (parent[key] ??= {}), values)[last] = value;
  }
  return values;
}

/** @param {unknown} value */
const spell = (value) => [value].flat().join(" ").trim();

/** @param {string} template @param {Values} values */
function fillText(template, values) {
  return template.replace(/\{(\w+)\}/g, (whole, name) => (Object.hasOwn(values, name) ? spell(values[name]) : whole));
}

/** Takes the values that it uses out. @param {string} template @param {Values} values */
function fillPath(template, values) {
  return template.replace(/\{(\w+)\}/g, (_, name) => {
    const value = spell(values[name]);
    if (!value) throw new Error(`Fill in the ${name}.`);
    delete values[name];
    return encodeURIComponent(value);
  });
}

/** @param {HTMLFormElement} form */
function send(form) {
  const { api = "", ifMatch, ifNoneMatch } = form.dataset;
  const [method, path] = api.split(" ");
  const body = valuesOf(form);
  const url = fillPath(path, body);
  const headers = { ...(ifMatch && { "if-match": ifMatch }), ...(ifNoneMatch && { "if-none-match": ifNoneMatch }) };
  return request(url, { method, headers, body: method === "DELETE" ? null : JSON.stringify(body) });
}

/** @param {HTMLFormElement} form @param {Values} values @param {string | null} etag */
function undoOf(form, values, etag) {
  const template = form.querySelector("template")?.content.querySelector("form");
  if (!template) return undefined;
  const undo = document.importNode(template, true);
  for (const field of /** @type {NodeListOf<Field>} */ (undo.querySelectorAll("[type=hidden]:not([value])"))) {
    field.value = spell(values[field.name]);
  }
  if (etag) undo.dataset.ifMatch = etag;
  return undo;
}

/** @param {string} secret */
function reveal(secret) {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("reveal"));
  dialog.querySelector("pre")?.replaceChildren(secret);
  dialog.showModal();
}

/** @param {HTMLFormElement} form @param {string} label That of the button which sent the form. */
async function submit(form, label) {
  const sent = valuesOf(form);
  const response = await send(form);
  const answer = response.status === 204 ? {} : await response.json();
  if (response.status === PRECONDITION_FAILED && form.dataset.editor) await showConflict(form);
  // A row that is out of date is shown as it now is. A dialog keeps what was typed.
  else if (response.status === PRECONDITION_FAILED && !form.closest("dialog")) await refresh(form);
  if (!response.ok) throw new Error(answer.detail);

  const values = { ...sent, ...answer };
  const done = form.dataset.done && fillText(form.dataset.done, values);
  if (form.dataset.then) {
    if (form.id === "sign-out") sessionStorage.clear();
    if (done) sayOnNextPage(done);
    return location.assign(fillPath(form.dataset.then, answer));
  }
  const undo = undoOf(form, values, response.headers.get("etag"));
  const dialog = form.closest("dialog");
  dialog?.close();
  if (dialog) form.reset();
  if (form.dataset.editor) dropDraft(form);
  if (form.dataset.reveal) reveal(answer[form.dataset.reveal]);
  // The change is made, whether or not the page can be fetched.
  await refresh(form).catch(() => {});
  if (!form.dataset.reveal) sayDone(done ?? `${label}: done.`, undo);
}

/** @param {SubmitEvent} event */
async function onSubmit(event) {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (!form.dataset.api) return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(fillText(form.dataset.confirm, valuesOf(form))))) return;
  // Whatever was typed from here on would be neither saved nor kept.
  const areas = [...form.querySelectorAll("textarea")];
  areas.forEach((area) => (area.readOnly = true));
  form.ariaBusy = "true";
  setLeaving("then" in form.dataset);
  await submit(form, event.submitter?.textContent ?? "").catch((error) => {
    setLeaving(false);
    sayRefused(error.message, form.closest("dialog[open]"));
  });
  form.ariaBusy = null;
  areas.forEach((area) => (area.readOnly = false));
}

/** A button with `data-name` and `data-if-match` aims the dialog's form at one thing. @param {HTMLElement} button */
function openDialog({ dataset: { open = "", name, ifMatch } }) {
  const dialog = document.getElementById(open);
  if (!(dialog instanceof HTMLDialogElement)) return;
  const field = /** @type {HTMLInputElement | null} */ (dialog.querySelector("[name=name]"));
  if (name && field?.form) {
    if (field.value !== name) field.form.reset();
    field.value = name;
    field.form.dataset.ifMatch = ifMatch;
  }
  dialog.showModal();
}

/** @param {MouseEvent} event */
function onClick(event) {
  const { target, detail: clicks } = event;
  if (!(target instanceof HTMLElement)) return;
  // The second half of a double click could land on whatever the first half has put there.
  if (clicks > 1 && target.closest("form[data-api] button")) return event.preventDefault();
  openDialog(target);
  if ("close" in target.dataset) target.closest("dialog")?.close();
}

export function handleForms() {
  document.addEventListener("submit", onSubmit);
  document.addEventListener("click", onClick);
  // A dialog that shows present values follows the server again once its edits are dropped.
  for (const dialog of document.querySelectorAll("dialog:has([data-live])")) {
    dialog.addEventListener("close", () => dialog.querySelector("form")?.reset());
  }
}
