// Forms meet names that exist, and things that have changed since the page showed them.
import assert from "node:assert/strict";
import { answer, browse, follow, picture, press, refresh, see, send, server, sh, signIn } from "./common.js";

const setPolicy = (name, text) => sh(`echo '${text}' >${name}.toml; paddock policy set ${name}`);
const source = (name) => sh(`paddock policy show ${name}`);

setPolicy("api", "# api");
setPolicy("web", "# first");
sh(`paddock policy default web; echo value | paddock secret set key --to a.test --env KEY
    touch tools.toml; paddock template build tools; paddock user create lead --role owner
    ssh-keygen -qN '' -t ed25519 -f spare; paddock key add spare.pub`);

await browse(async (open) => {
  const page = await signIn(await open());
  const refused = (text) => page.getByRole("alert").getByText(text).waitFor();

  const everything = () => sh("for noun in policy secret template user key; do paddock $noun ls --json; done");
  const before = everything();
  for (const [path, button, fields] of [
    ["policies", "New policy", { name: " Web" }],
    ["secrets", "Set a secret", { name: "key", value: "other" }],
    ["templates", "Build a template", { name: "tools", "definition.steps": "true" }],
    ["members", "Add a member", { user: "lead" }],
    ["account", "Add an SSH key", { public_key: sh("cat spare.pub") }],
  ]) {
    await page.goto(`${server}/${path}`);
    await send(page, button, fields);
    await refused("already exists");
    const [name, value] = Object.entries(fields).at(-1);
    assert.equal(await page.locator(`dialog[open] [name="${name}"]`).inputValue(), value);
  }
  assert.equal(everything(), before);

  await page.goto(`${server}/secrets`);
  await send(page, "Replace key", { value: "other", to: "b.test" });
  await see(page, "Replaced the secret key");
  assert.match(sh("paddock secret show key"), /b\.test/);

  await page.goto(`${server}/members`);
  await page.locator("tr", { hasText: "lead" }).getByLabel("Role").selectOption("member");
  sh("paddock team add default lead --role auditor");
  await press(page.locator("tr", { hasText: "lead" }), "Change");
  await refused("has changed since");
  await press(page, "Set the quota");
  await page.locator("#quota [name=cpus]").first().fill("8");
  sh("paddock team quota default --sessions 5");
  await refresh(page);
  await press(page, "Save");
  await refused("quota has changed");
  await refresh(page);
  await refused("quota has changed");
  await press(page, "Cancel");
  await see(page, "of 5");
  await refresh(page);
  await send(page, "Set the quota", { cpus: "8" });
  await see(page, "of 8");
  await press(page, "Undo");
  await see(page, "Put back the earlier quota");
  const { sessions, cpus } = JSON.parse(sh("paddock team show default --json")).quota;
  assert.deepEqual([sessions, cpus], [5, null]);

  // Saving one policy keeps what was typed into another, and so does a reload.
  await page.goto(`${server}/policies`);
  const editor = (name) => page.getByLabel(`The policy ${name}`);
  const save = (name) => press(page.locator(`#policy-${name}`), "Save a new version");
  await editor("web").fill("# mine");
  await editor("api").fill("# api, edited");
  await save("api");
  await see(page, "Saved version 2 of the policy api");
  assert.equal(await editor("web").inputValue(), "# mine");
  await page.reload();
  assert.equal(await editor("web").inputValue(), "# mine");

  setPolicy("web", "# from the CLI");
  await refresh(page);
  await save("web");
  await page.locator(".conflict").getByText("# from the CLI").waitFor();
  assert.deepEqual([await editor("web").inputValue(), source("web")], ["# mine", "# from the CLI"]);
  await picture(page, "conflict");
  await page.reload();
  await page.locator(".conflict").getByText("# mine").waitFor();
  await refresh(page);
  await press(page, "Edit my text instead");
  setPolicy("web", "# from the CLI again");
  await save("web");
  await press(page, "Replace it with my text");
  await see(page, "Saved version 4");
  assert.equal(source("web"), "# mine");
  await press(page, "Undo");
  await see(page, "Restored version 3 of the policy web in default, as version 5.");
  assert.equal(await editor("web").inputValue(), "# from the CLI again\n");

  await editor("api").fill("# outlives the policy");
  sh("paddock policy rm api");
  await refresh(page);
  await save("api");
  await press(page, "Create it again");
  await see(page, "Saved version 1 of the policy api");
  assert.equal(source("api"), "# outlives the policy");

  // "Unset" speaks of the default that the page showed, and of no other.
  await page.getByRole("button", { name: "Unset as default" }).hover();
  sh("paddock policy default api");
  await page.mouse.down();
  await page.mouse.up();
  await refused("choice of default has changed");

  await follow(page.locator("section", { has: editor("web") }), "Versions");
  await see(page, "# first");
  await picture(page, "versions");
  const restore = page.getByRole("button", { name: "Restore version 1" });
  assert.match(await answer(page, restore, { accept: true }), /policy web of the team default back to version 1/);
  await see(page, "as version 6");
  assert.equal(source("web"), "# first");
});
