// Keeps each element that has an id and `data-live` as the server renders it, and moves nothing that a person aims at.
//
// While the pointer or the focus is in a list, its rows keep their places, unless it has `data-in-order`. An update that
// would still move the row or control there, or remove that control, is taken back before the browser paints it.

import { morph, revertibly } from "./morph.js";
import { request } from "./proof.js";

const REFRESH_MS = 2500;
const CONTROL = "a, button, select";
const clock = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

/** @type {{ x: number, y: number } | undefined} */
let pointer;
/** The form that was sent last. Its button has done its job, and may make way for the next. @type {Element | undefined} */
let spent;
/** Whether the pointer has moved while a form was waiting for its answer. */
let hasMovedOn = false;
/** Counts requests, so that a slow answer never replaces a newer one. */
let requested = 0;
let applied = 0;
/** Whether a form is on its way to another page, which a reload would call off. */
let isLeaving = false;

/** @param {boolean} value */
export function setLeaving(value) {
  isLeaving = value;
}

/** The team that the page was rendered for. */
export const shownTeam = () => document.getElementById("team")?.dataset.shown;

/** @param {string} team @param {string} [address] */
export function inTeam(team, address = location.href) {
  const url = new URL(address);
  url.searchParams.set("team", team);
  return url.href;
}

/** @param {ParentNode} root */
function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

/** This page, as the server renders it now. */
export async function fetchPage() {
  const team = shownTeam();
  const response = await request(team ? inTeam(team) : location.href);
  if (response.redirected && !isLeaving) location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localizeTimes(page);
  return page;
}

const underPointer = () => (pointer && document.elementFromPoint(pointer.x, pointer.y)) ?? null;

/** Notes what is aimed at. The function that it returns says whether that has been disturbed since. */
function watchAim() {
  const isAimedAt = (/** @type {Element | null | undefined} */ it) => it && it !== document.body && !spent?.contains(it);
  const control = underPointer()?.closest(CONTROL);
  const aims = [control, underPointer()?.closest("tr, li, textarea"), document.activeElement].filter(isAimedAt);
  const places = /** @type {Element[]} */ (aims).map((element) => ({ element, was: element.getBoundingClientRect() }));
  return () => {
    const hasMoved = places.some(({ element, was }) => {
      const now = element.getBoundingClientRect();
      return element.isConnected && Math.hypot(now.x - was.x, now.y - was.y) > 1;
    });
    return hasMoved || Boolean(isAimedAt(control) && underPointer()?.closest(CONTROL) !== control);
  };
}

/** A form that is replaced hands the focus to the same field of its successor. @param {Element | null} former */
function restoreFocus(former) {
  if (!(former instanceof HTMLElement) || former === document.activeElement) return;
  const id = former.closest("form")?.getAttribute("id");
  const heir = former.isConnected ? former : id && document.querySelector(`#${id} ${former.tagName}`);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/** Says whether the update was made. @param {Element} region @param {Element} wanted @param {boolean} isAskedFor */
function update(region, wanted, isAskedFor) {
  if (region.innerHTML === wanted.innerHTML) return true;
  const selection = getSelection();
  if (!isAskedFor && selection?.isCollapsed === false && region.contains(selection.anchorNode)) return false;
  const focused = document.activeElement;
  const scrolled = scrollY;
  // A finger is not over a row until it lands on it.
  const isInUse = region.contains(underPointer()) || region.contains(focused) || matchMedia("(hover: none)").matches;
  const title = /** @type {Element | undefined} */ (wanted.querySelector("h1")?.cloneNode(true));
  const isDisturbed = watchAim();
  const revert = revertibly(region, () => morph(region, wanted, isInUse && !region.hasAttribute("data-in-order")));
  const mayStay = isAskedFor || !isDisturbed();
  if (!mayStay) {
    revert();
    scrollTo(scrollX, scrolled);
  }
  restoreFocus(focused);
  // A title gives the present state, even while the buttons beside it wait.
  const shownTitle = region.querySelector("h1");
  if (!mayStay && title && shownTitle) update(shownTitle, title, false);
  return mayStay;
}

/** @param {HTMLFormElement} [sent] A form that has just been answered. What that changed does not wait for a resting pointer. */
export async function refresh(sent) {
  const number = ++requested;
  const page = await fetchPage();
  if (number < applied && !sent) return;
  applied = number;
  const isAimingAtNext = hasMovedOn && underPointer()?.closest(CONTROL) && !sent?.contains(underPointer());
  // An editor that waited would show its text from before the save.
  const isAskedFor = sent !== undefined && (!isAimingAtNext || "editor" in sent.dataset);
  if (sent) {
    hasMovedOn = false;
    spent = sent;
    sent.ariaBusy = null;
    sent.reset();
  }
  const waiting = [...document.querySelectorAll("[data-live]")].filter((region) => {
    const wanted = page.getElementById(region.id);
    return wanted && !update(region, wanted, isAskedFor);
  });
  document.getElementById("waiting")?.toggleAttribute("hidden", waiting.length === 0);
}

async function stayCurrent() {
  const started = performance.now();
  // While the server restarts, the page stays as it is.
  if (!document.hidden) await refresh().catch(() => {});
  // A page that is slow to make is asked for less often.
  setTimeout(stayCurrent, REFRESH_MS + 4 * (performance.now() - started));
}

/** @param {PointerEvent} event */
function track({ type, clientX, clientY, pointerType, target }) {
  if (type === "pointermove") hasMovedOn = document.querySelector("form[aria-busy]") !== null;
  pointer = pointerType === "touch" ? undefined : { x: clientX, y: clientY };
  if (!spent?.contains(/** @type {Node} */ (target))) spent = undefined;
}

export function followServer() {
  localizeTimes(document);
  document.addEventListener("pointerover", track);
  document.addEventListener("pointermove", track);
  document.documentElement.addEventListener("pointerleave", () => (pointer = undefined));
  if (document.querySelector("[data-live]")) setTimeout(stayCurrent, REFRESH_MS);
}
