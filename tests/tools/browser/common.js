import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

export const server = process.env.PADDOCK_URL;
export const sh = (script) => execSync(script, { shell: "bash", encoding: "utf8" }).trim();
export const press = (within, name) => within.getByRole("button", { name, exact: true }).click();
export const follow = (within, name) => within.getByRole("link", { name, exact: true }).first().click();
export const see = (page, text) => page.getByText(text).filter({ visible: true }).first().waitFor();

/** Makes the update that the page's timer would make next. */
export const refresh = (page) => page.evaluate(async () => (await import("/assets/live.js")).refresh());

/** Presses a button, and returns the question that it asks. */
export async function answer(page, button, { accept }) {
  const [usual] = page.listeners("dialog");
  page.off("dialog", usual);
  const asked = page.waitForEvent("dialog").then(async (dialog) => {
    await (accept ? dialog.accept() : dialog.dismiss());
    return dialog.message();
  });
  await button.click();
  return asked.finally(() => page.on("dialog", usual));
}

/** Has a session try each name, and waits until the server has heard of that. */
export function contact(session, ...names) {
  for (const name of names) {
    sh(`paddock exec ${session} -- curl -s http://${name}
        timeout 240 sh -c 'until paddock denials ${session} --json | grep -qF ${name}; do sleep 0.1; done'`);
  }
}

/** Any script error, dialog other than our own question, or breach of the content security policy fails. */
export async function browse(steps) {
  const browser = await chromium.launch({ executablePath: sh("command -v chromium") });
  const faults = [];
  const open = async () => {
    const page = await browser.newPage({ viewport: { width: 1360, height: 860 }, ignoreHTTPSErrors: true });
    page.setDefaultTimeout(1000 * (process.env.TEST_PATIENCE ?? 240));
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => /violates the following Content/.test(line.text()) && faults.push(line.text()));
    page.on("dialog", (dialog) => (dialog.type() === "confirm" || faults.push(dialog.message()), dialog.accept()));
    return page;
  };
  try {
    await steps(open);
    assert.deepEqual(faults, []);
  } catch (error) {
    for (const page of browser.contexts().flatMap((context) => context.pages())) {
      console.error(page.url(), faults, (await page.locator("body").innerText()).slice(0, 1500));
    }
    throw error;
  } finally {
    await browser.close();
  }
}

export async function signIn(page, variables = "") {
  await page.goto(sh(`${variables} paddock dashboard`));
  await press(page, "Sign in with this link");
  await page.waitForURL("**/sessions");
  return page;
}

/** Opens a dialog, fills its fields by name, and sends it from the keyboard. */
export async function send(page, button, fields) {
  await press(page, button);
  const dialog = page.locator("dialog[open]");
  for (const [name, value] of Object.entries(fields)) {
    const field = dialog.locator(`[name="${name}"]`);
    await ((await field.evaluate((it) => it.tagName)) === "SELECT" ? field.selectOption(value) : field.fill(value));
  }
  await dialog.locator(".primary").press("Enter");
}

/** Saves the page in $SCREENSHOTS, and again on a phone in the dark, where it must fit. */
export async function picture(page, name) {
  const save = (variant) => page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}${variant}.png` });
  await save("");
  await page.emulateMedia({ colorScheme: "dark" });
  await page.setViewportSize({ width: 390, height: 780 });
  await page.waitForFunction(() => document.documentElement.scrollWidth <= innerWidth);
  await save("-phone");
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize({ width: 1360, height: 860 });
}
