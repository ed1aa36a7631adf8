import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { browse, follow, press, see, server, sh } from "./common.js";

const ALONE = "unset PADDOCK_URL PADDOCK_TOKEN; export XDG_CONFIG_HOME=$TESTBED/alone;";

await browse(async (open) => {
  const signInAs = async (address, start = server) => {
    const page = await open();
    await page.goto(start);
    await follow(page, "Sign in with your organisation");
    await page.locator("[name=login]").fill(address);
    await page.locator("[name=password]").fill("any");
    await press(page, "Sign-in");
    await press(page, "Continue");
    return page;
  };
  await see(await signInAs("stranger@other.test"), "there is no user for stranger@other.test");
  await see(await signInAs("unverified@acme.test"), "no verified address");
  await see(await signInAs("new.hire@acme.test"), "No sessions yet");
  assert.match(sh("paddock user ls"), /new-hire +no +default \(auditor\)/);
  sh("paddock user rm new-hire");
  await see(await signInAs("new.hire@acme.test"), "has been removed");

  const login = spawn("bash", ["-c", `${ALONE} paddock login ${server} --browser`]);
  const ended = once(login, "exit");
  let said = "";
  while (!/the code \w+\./.test(said)) said += await once(login.stderr, "data");
  const page = await signInAs("lead@other.test", said.match(/http\S+/)[0]);
  await see(page, said.match(/the code (\w+)/)[1]);
  await press(page, "Approve");
  await page.waitForURL("**/account");
  assert.deepEqual(await ended, [0, null]);
  assert.match(sh(`${ALONE} paddock user show`), /lead +no +default \(owner\)/);

  await page.goto(`${server}/sign-in/callback?code=stolen&state=guessed`);
  await see(page, "not begun in this browser");
});
