// Forms that edit a stored text, such as a policy. What is typed outlasts a conflict, a reload and a visit to another page.
//
// Such a form has an id and one textarea. `data-editor` names the text, and `data-version` the version that is shown.

import { fetchPage, refresh } from "./live.js";

/** @param {HTMLFormElement} form */
const areaOf = (form) => /** @type {HTMLTextAreaElement} */ (form.querySelector("textarea"));

/** The address holds the team and the name. @param {HTMLFormElement} form */
const draftKey = (form) => `paddock-draft ${form.dataset.api}`;

/** @param {HTMLFormElement} form */
export function dropDraft(form) {
  sessionStorage.removeItem(draftKey(form));
  form.querySelector(".conflict")?.remove();
}

/** @param {HTMLFormElement} form */
function saveDraft(form) {
  const { value, defaultValue } = areaOf(form);
  if (value === defaultValue) sessionStorage.removeItem(draftKey(form));
  else sessionStorage.setItem(draftKey(form), JSON.stringify({ text: value, base: form.dataset.ifMatch }));
}

/**
 * Shows another text below the form's own, and asks what to do with the person's.
 * @param {HTMLFormElement} form
 * @param {{ message: string, text: string, keepLabel: string, keep: () => void, discard: () => void }} choice
 */
function offer(form, { message, text, keepLabel, keep, discard }) {
  const template = /** @type {HTMLTemplateElement} */ (document.getElementById("conflict"));
  const panel = /** @type {Element} */ (template.content.firstElementChild?.cloneNode(true));
  panel.querySelector("p")?.append(message);
  panel.querySelector("pre")?.append(text);
  panel.querySelector("[data-keep]")?.append(keepLabel);
  panel.querySelector("[data-keep]")?.addEventListener("click", keep);
  panel.querySelector("[data-discard]")?.addEventListener("click", discard);
  form.querySelector(".conflict")?.remove();
  form.append(panel);
}

/** After the server has refused a save, since the text is no longer the one that was edited. @param {HTMLFormElement} form */
export async function showConflict(form) {
  const theirs = /** @type {HTMLFormElement | null} */ ((await fetchPage()).getElementById(form.id));
  const subject = form.dataset.editor;
  offer(form, {
    message: theirs
      ? `Conflict: ${subject} changed while you were editing. Your text above is not saved. This is ${theirs.dataset.version}:`
      : `Conflict: ${subject} was deleted while you were editing. Your text above is not saved.`,
    text: theirs ? areaOf(theirs).defaultValue : "",
    keepLabel: theirs ? "Replace it with my text" : "Create it again",
    keep() {
      if (theirs && !confirm(`Replace ${theirs.dataset.version}, of ${subject} with your text?`)) return;
      // The save now builds on their version, and Undo leads back to it.
      form.querySelector("template")?.remove();
      form.append(...(theirs?.querySelectorAll("template") ?? []));
      form.removeAttribute("data-if-match");
      form.removeAttribute("data-if-none-match");
      Object.assign(form.dataset, theirs ? { ifMatch: theirs.dataset.ifMatch } : { ifNoneMatch: "*" });
      form.requestSubmit();
    },
    discard() {
      dropDraft(form);
      refresh(form);
    },
  });
}

/** A draft of an older version is only offered, so that it cannot quietly replace a newer one. @param {HTMLFormElement} form */
function restoreDraft(form) {
  const draft = JSON.parse(sessionStorage.getItem(draftKey(form)) ?? "null");
  if (!draft) return;
  const restore = () => {
    form.querySelector(".conflict")?.remove();
    areaOf(form).value = draft.text;
    saveDraft(form);
  };
  if (draft.base === form.dataset.ifMatch || draft.text === areaOf(form).defaultValue) return restore();
  offer(form, {
    message: `Above is ${form.dataset.version}. You had typed this text into an earlier version, and it is not saved:`,
    text: draft.text,
    keepLabel: "Edit my text instead",
    keep: restore,
    discard: () => dropDraft(form),
  });
}

export function keepDrafts() {
  /** @type {NodeListOf<HTMLFormElement>} */ (document.querySelectorAll("form[data-editor]")).forEach(restoreDraft);
  document.addEventListener("input", ({ target }) => {
    if (target instanceof HTMLTextAreaElement && target.form?.dataset.editor) saveDraft(target.form);
  });
}
