// Live lists change while a person aims at a button in them.
import assert from "node:assert/strict";
import { answer, browse, contact, picture, press, refresh, see, server, sh, signIn } from "./common.js";

const allowed = () => JSON.parse(sh("paddock show s --json")).policy.allow;
const setSecret = (name) => sh(`echo value | paddock secret set ${name} --to a.test --env KEY`);

sh("paddock create s; paddock create t");
contact("s", "first.test", "second.test");

await browse(async (open) => {
  const page = await signIn(await open());
  const button = (name) => page.getByRole("button", { name, exact: true });
  /** Rests the pointer on a control during `change`, and checks that the control stays. */
  const restOn = async (control, change) => {
    await control.hover();
    const place = await control.boundingBox();
    change();
    await refresh(page);
    assert.deepEqual(await control.boundingBox(), place);
  };
  const click = async (clickCount = 1) => (await page.mouse.down({ clickCount }), page.mouse.up({ clickCount }));
  const destinations = () => page.locator("#denials .text").allInnerTexts();

  await page.goto(`${server}/denials`);
  await restOn(button("Allow first.test for s"), () => contact("s", "first.test", `a-${"long-".repeat(11)}name.test`));
  assert.deepEqual((await destinations()).slice(0, 2), ["second.test:80", "first.test:80"]);
  await click();
  await page.getByRole("status").getByText("Allowed first.test for s in default.").waitFor();
  assert.deepEqual(allowed(), ["first.test"]);
  await press(page, "Undo");
  await see(page, "Took back first.test");
  assert.deepEqual(allowed(), []);
  await refresh(page);
  assert.match((await destinations())[0], /^a-long/);

  // The same with the keyboard.
  await button("Allow second.test for s").focus();
  const place = await button("Allow second.test for s").boundingBox();
  contact("s", "third.test");
  await refresh(page);
  assert.deepEqual(await button("Allow second.test for s").boundingBox(), place);
  await page.keyboard.press("Enter");
  await see(page, "Allowed second.test");
  assert.deepEqual(allowed(), ["second.test"]);
  await picture(page, "allowed");

  // A slow answer moves nothing under a pointer that has gone on to the next button.
  sh("paddock deny s third.test");
  await page.reload();
  let release;
  const released = new Promise((resolve) => (release = resolve));
  await page.route("**/access", async (route) => (await released, route.continue()));
  await press(page, "Remove the rule deny = third.test from s");
  await button("Allow first.test for s").hover();
  const next = await button("Allow first.test for s").boundingBox();
  release();
  await see(page, "Removed the rule");
  assert.deepEqual(await button("Allow first.test for s").boundingBox(), next);

  await page.goto(`${server}/secrets`);
  ["b", "d", "f"].forEach(setSecret);
  await refresh(page);
  await restOn(button("Delete d"), () => sh("paddock secret rm b"));
  await restOn(button("Delete d"), () => setSecret("a"));
  await restOn(button("Delete f"), () => setSecret("f"));
  // The row under the pointer is out of date, so its button must not delete the newer value.
  await click();
  await page.getByRole("alert").getByText("has changed since").waitFor();
  assert.match(await answer(page, button("Delete d"), { accept: true }), /secret d of the team default/);
  await see(page, "Deleted the secret d");
  assert.equal(await page.locator("button:hover").count(), 0);
  assert.deepEqual(JSON.parse(sh("paddock secret ls --json")).map((it) => it.name), ["a", "f"]);

  await page.goto(`${server}/sessions`);
  await restOn(page.getByRole("link", { name: "s", exact: true }), () => sh("paddock create u"));

  // What grows above a button waits, and follows once the pointer has left.
  sh("paddock snapshot create t one");
  await page.goto(`${server}/sessions/t`);
  await restOn(button("Restore"), () => sh("paddock allow t {1,2,3,4,5,6,7,8,9}.test"));
  await see(page, "Updates wait");
  await page.mouse.move(0, 0);
  await see(page, "9.test");

  // Pause does not become Resume under the pointer, though the heading tells the truth.
  await restOn(button("Pause"), () => sh("paddock pause t"));
  await page.locator("h1 .paused").waitFor();
  await page.mouse.move(0, 0);
  await refresh(page);
  await press(page, "Resume");
  await button("Pause").waitFor();
  await click(2);
  await refresh(page);
  assert.equal(JSON.parse(sh("paddock show t --json")).state, "running");

  // On a slow link, no button is offered before it works.
  const delivered = new Promise((resolve) => (release = resolve));
  await page.route("**/assets/forms.js", async (route) => (await delivered, route.continue()));
  await page.goto(`${server}/sessions`, { waitUntil: "commit" });
  await page.locator("[data-open=create]").waitFor({ state: "attached" });
  await page.locator("[data-open=create]").waitFor({ state: "hidden" });
  release();
  await press(page, "New session");
  await see(page, "New session in default");
});
