// What the dashboard says of deny rules, and of a session in observe mode.
import assert from "node:assert/strict";
import { answer, browse, contact, picture, press, see, server, sh, signIn } from "./common.js";

const policy = () => JSON.parse(sh("paddock show s --json")).policy;

sh(`echo 'deny = ["*.shared.test"]' >web.toml; paddock policy set web
    printf 'mode = "observe"\ndeny = ["no.origin.test"]' >watch.toml
    paddock create s --policy web --deny own.test; paddock create open --policy watch.toml`);
const address = sh("paddock exec open -- curl -s http://www.origin.test").split(" ").at(-1);
sh(`paddock allow s by-address.origin.test; paddock deny s ${address}`);
contact("s", "own.test", "a.shared.test", "later.test", "by-address.origin.test");
contact("open", "www.origin.test", "no.origin.test");
sh("paddock deny s later.test");

await browse(async (open) => {
  const page = await signIn(await open());
  const row = (name) => page.locator("tr", { hasText: `${name}:80` });
  await page.goto(`${server}/denials`);
  for (const [name, why, buttons] of [
    ["own.test", "deny = own.test forbids it. That rule was set for this session", ["Remove rule"]],
    ["later.test", "deny = later.test forbids it", ["Remove rule"]],
    ["by-address.origin.test", `deny = ${address} forbids it`, ["Remove rule"]],
    ["a.shared.test", "deny = *.shared.test forbids it. That rule is in the policy web", []],
    ["no.origin.test", "deny = no.origin.test forbids it", []],
  ]) {
    assert.ok((await row(name).innerText()).includes(why), await row(name).innerText());
    assert.deepEqual(await row(name).getByRole("button").allInnerTexts(), buttons);
  }
  assert.doesNotMatch(await page.locator("#denials").innerText(), /www.origin.test/);
  assert.match(await page.locator("#delivered").innerText(), /Delivered with no rule[^]*www.origin.test/);
  await picture(page, "deny-rules");

  const remove = row("own.test").getByRole("button");
  assert.match(await answer(page, remove, { accept: false }), /deny = own.test from the session s of the team default/);
  assert.ok(policy().deny.includes("own.test"));
  await answer(page, remove, { accept: true });
  await row("own.test").getByRole("button", { name: "Allow" }).waitFor();
  assert.ok(![...policy().deny, ...policy().allow].includes("own.test"));
  await press(page, "Undo");
  await see(page, "Denied own.test");

  await page.goto(`${server}/sessions/s`);
  await page.getByLabel("Destinations to allow").fill("own.test");
  await press(page, "Allow");
  await page.getByRole("alert").getByText("deny = own.test").waitFor();
  assert.ok(policy().deny.includes("own.test"));
  await picture(page, "session-rules");

  await page.goto(`${server}/sessions/open`);
  assert.match(await page.locator("h1").innerText(), /running\s+open/);
  const access = await page.locator("#access").innerText();
  assert.match(access, /Every public destination[^]*no.origin.test/);
  assert.doesNotMatch(access, /No whole destination|All else/);
  await picture(page, "session-open");
  await page.goto(`${server}/sessions/open/timeline?view=summary`);
  assert.match(await row("www.origin.test").innerText(), /delivered/);
});
