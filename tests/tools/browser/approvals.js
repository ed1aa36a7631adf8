// A person follows a webhook's link on a phone, signs in, and answers. The session `web` has three questions.
import assert from "node:assert/strict";
import { browse, follow, picture, press, see, server, sh, signIn } from "./common.js";

const waiting = () => JSON.parse(sh("paddock approvals web --json"));
const find = (path) => waiting().find((it) => it.what.includes(path)).id;

await browse(async (open) => {
  const page = await open();
  const link = `${server}/approvals/${find("/first")}`;
  await page.goto(link);
  await page.waitForURL("**/sign-in?**");
  await signIn(page);
  await page.goto(link);
  await see(page, "<img src=x onerror=alert(1)>\\u{202e}");
  await picture(page, "approval");
  assert.equal(waiting().length, 3);

  await page.setViewportSize({ width: 390, height: 780 });
  await press(page, "Approve once");
  await see(page, "answered by");
  await follow(page, "Approvals");
  await see(page, "/second");
  await picture(page, "approvals");
  await page.goto(`${server}/approvals/${find("/second")}`);
  await page.getByLabel("tell the agent why").fill("Not from a phone");
  await press(page, "Refuse");
  await see(page, "answered by");
  await page.goto(`${server}/approvals/${find("/third")}`);
  await press(page, "Approve always");
  await see(page, "answered by");
});
