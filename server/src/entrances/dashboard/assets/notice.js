// Says what a change did, or why it was refused.

const CARRIED = "paddock-notice";

const notice = /** @type {HTMLElement} */ (document.getElementById("notice"));

/** @param {string} role @param {(string | Node)[]} content @param {Element} within */
function show(role, content, within) {
  within.append(notice);
  notice.role = role;
  notice.replaceChildren(...content);
  notice.showPopover();
}

/** @param {string} text @param {Element | null} dialog An open one, behind which the notice could not be read. */
export function sayRefused(text, dialog) {
  show("alert", [text], dialog ?? document.body);
}

/** @param {string} text @param {HTMLFormElement} [undo] */
export function sayDone(text, undo) {
  undo?.append(Object.assign(document.createElement("button"), { className: "small", textContent: "Undo" }));
  show("status", undo ? [text, undo] : [text], document.body);
}

/** @param {string} text */
export function sayOnNextPage(text) {
  sessionStorage.setItem(CARRIED, text);
}

export function sayCarried() {
  const text = sessionStorage.getItem(CARRIED);
  sessionStorage.removeItem(CARRIED);
  if (text) sayDone(text);
}
