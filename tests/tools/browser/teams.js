// Two tabs show two teams, which have things of the same names.
import assert from "node:assert/strict";
import { answer, browse, follow, press, refresh, see, send, server, sh, signIn } from "./common.js";

const names = (noun, team) => JSON.parse(sh(`paddock ${noun} ls --team ${team} --json`)).map((it) => it.name);

sh(`paddock team create other; touch it.toml; paddock user create dev; paddock team add other dev
    for team in default other; do
      echo value | paddock secret set it --to $team.test --env KEY --team $team; paddock policy set it --team $team
    done; paddock template build it --team default`);

await browse(async (open) => {
  const first = await signIn(await open());
  const opened = first.waitForEvent("popup");
  await first.evaluate(() => window.open("/secrets"));
  const second = await opened;
  const choose = async (team) => {
    await second.locator("#team").selectOption(team);
    await see(second, `Secrets of ${team}`);
  };

  for (const [path, button] of [["secrets", "Delete it"], ["policies", "Delete"], ["templates", "Delete"], ["members", "Remove dev"]]) {
    await choose("default");
    await first.goto(`${server}/${path}`);
    await first.waitForURL(`**/${path}?team=default`);
    await choose("other");
    await refresh(first);
    await first.reload();
    const question = await answer(first, first.getByRole("button", { name: button, exact: true }), { accept: true });
    assert.match(question, /the team default/);
    await first.getByRole("status").getByText("default").waitFor();
  }
  assert.deepEqual([names("secret", "default"), names("secret", "other")], [[], ["it"]]);
  assert.deepEqual([names("policy", "default"), names("policy", "other")], [[], ["it"]]);
  assert.match(sh("paddock user show dev"), /no +other \(member\) +active$/);

  // A link keeps the tab's team too.
  await follow(first, "Sessions");
  await send(first, "New session", { name: "web" });
  await see(first, "Created web in default.");

  await first.goto(`${server}/secrets?team=missing`);
  await see(first, "no team missing");

  // So does signing in on the way.
  const fresh = await open();
  await fresh.goto(`${server}/secrets?team=other`);
  await fresh.goto(`${fresh.url()}#${sh("paddock dashboard").split("#")[1]}`);
  await press(fresh, "Sign in with this link");
  await see(fresh, "Secrets of other");
});
