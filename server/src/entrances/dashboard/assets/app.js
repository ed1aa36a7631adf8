// Sets up what every page shares: navigation, signing in, forms, and the parts that keep themselves current.

import { keepDrafts } from "./editors.js";
import { handleForms } from "./forms.js";
import { followServer, inTeam, shownTeam } from "./live.js";
import { sayCarried } from "./notice.js";
import { keepProof } from "./proof.js";

function markCurrentLinks() {
  for (const link of /** @type {NodeListOf<HTMLAnchorElement>} */ (document.querySelectorAll("aside nav a"))) {
    if (location.pathname.startsWith(link.pathname)) link.ariaCurrent = "page";
  }
  const here = new URLSearchParams(location.search);
  const tabs = [.../** @type {NodeListOf<HTMLAnchorElement>} */ (document.querySelectorAll(".tabs a"))];
  const view = (/** @type {string} */ path) => path.split("/").slice(3).join("/");
  const current = tabs.findLast((tab) => view(tab.pathname) === view(location.pathname)
    && [...new URLSearchParams(tab.search)].every(([name, value]) => name === "team" || here.get(name) === value));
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

/** A page that belongs to a team has the team in its address, so no other tab can change what it shows. */
function offerTeams() {
  const team = shownTeam();
  const section = /** @type {HTMLAnchorElement | null} */ (document.querySelector("aside [aria-current][data-of-team]"));
  if (team && section) history.replaceState(null, "", inTeam(team));
  document.getElementById("team")?.addEventListener("change", ({ target }) => {
    const menu = /** @type {HTMLSelectElement} */ (target);
    document.cookie = `team=${menu.value}; path=/; max-age=31536000; samesite=lax`;
    location.assign(inTeam(menu.value, section?.href ?? location.href.split("#")[0]));
    // The browser may keep this page for the way back.
    addEventListener("pagehide", () => (menu.value = team ?? ""));
  });
}

document.body.classList.remove("loading");
addEventListener("hashchange", offerSignIn);
offerSignIn();
finishSignIn();
markCurrentLinks();
offerTeams();
handleForms();
keepDrafts();
followServer();
sayCarried();
