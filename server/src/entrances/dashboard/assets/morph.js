// Turns what a page shows into what the server now renders, and touches only what differs.
//
// A form, link or button is kept as it is or replaced whole, so no control changes its meaning while it has the focus.
// A form that someone has typed into is always kept, with the `data-if-match` of what they started from.

/** @param {Element} element */
export function isEdited(element) {
  if (element.querySelector(".conflict")) return true;
  return [...element.querySelectorAll("input, textarea, option")].some((field) => {
    if (field instanceof HTMLOptionElement) return field.defaultSelected && !field.selected;
    const { value, defaultValue, type } = /** @type {HTMLInputElement} */ (field);
    return type !== "checkbox" && value !== defaultValue;
  });
}

/** What a row of a list stands for: its `data-key`, or else its first link. @param {Node} node */
function subjectOf(node) {
  if (!(node instanceof HTMLElement)) return undefined;
  return node.dataset.key ?? (node.matches("tr") ? node.querySelector("a")?.getAttribute("href") : undefined);
}

/** @param {Element} element */
function keyOf(element) {
  if (element.matches("a, button")) return element.outerHTML;
  return [element.tagName, element.id, subjectOf(element), element.getAttribute("data-api")].join(" ");
}

/** @param {Element} shown @param {Element} wanted */
function copyAttributes(shown, wanted) {
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (value === null) shown.removeAttribute(name);
    else if (value !== shown.getAttribute(name)) shown.setAttribute(name, value);
  }
}

/** Returns whichever of the two is to be shown. @param {Element} shown @param {Element} wanted @param {boolean} keepsPlaces */
function merge(shown, wanted, keepsPlaces) {
  if (shown.matches("form")) {
    // The browser notes in a textarea's style the size to which it has been dragged.
    const size = shown.querySelector("textarea")?.style.cssText;
    if (size) Object.assign(wanted.querySelector("textarea")?.style ?? {}, { cssText: size });
    return shown.ariaBusy || isEdited(shown) || shown.outerHTML === wanted.outerHTML ? shown : wanted;
  }
  copyAttributes(shown, wanted);
  morph(shown, wanted, keepsPlaces);
  return shown;
}

/** Moves no node that is already in order, since a move takes the focus away. @param {Element} parent @param {Node[]} nodes */
function arrange(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * Gives `shown` the content of `wanted`, which is used up.
 * With `keepsPlaces`, rows stay in their order: a new one goes last, and one that has gone leaves a blank.
 * @param {Element} shown @param {Element} wanted @param {boolean} keepsPlaces
 */
export function morph(shown, wanted, keepsPlaces) {
  if (shown.innerHTML === wanted.innerHTML) return;
  const before = [...shown.children];
  /** @type {Map<string, Element[]>} */
  const unmatched = new Map();
  for (const child of before) {
    const key = keyOf(child);
    if (!unmatched.get(key)?.push(child)) unmatched.set(key, [child]);
  }
  const nodes = [...wanted.childNodes].map((node) => {
    const counterpart = node instanceof Element && unmatched.get(keyOf(node))?.shift();
    return counterpart ? merge(counterpart, node, keepsPlaces) : node;
  });
  const gone = new Set([...unmatched.values()].flat());
  const edited = [...gone].filter(isEdited);
  if (!keepsPlaces || !before.some(subjectOf) || !nodes.some(subjectOf)) return arrange(shown, [...nodes, ...edited]);

  const blanks = [...gone].filter((row) => subjectOf(row) && !isEdited(row));
  for (const row of blanks) {
    row.classList.add("gone");
    row.setAttribute("inert", "");
  }
  const staying = new Set([...nodes, ...edited, ...blanks]);
  arrange(shown, [...new Set([...before.filter((child) => staying.has(child)), ...nodes])]);
}

/** Runs `change`, and returns a function that takes it back. @param {Element} element @param {() => void} change */
export function revertibly(element, change) {
  const observer = new MutationObserver(() => {});
  observer.observe(element, { subtree: true, childList: true, attributeOldValue: true });
  change();
  const records = observer.takeRecords().reverse();
  observer.disconnect();
  return () => {
    for (const { target, attributeName, oldValue, addedNodes, removedNodes, nextSibling } of records) {
      addedNodes.forEach((node) => target.removeChild(node));
      removedNodes.forEach((node) => target.insertBefore(node, nextSibling));
      if (!attributeName || !(target instanceof Element)) continue;
      if (oldValue === null) target.removeAttribute(attributeName);
      else target.setAttribute(attributeName, oldValue);
    }
  };
}
