// A guest's server on another port of the dashboard's host gets the cookie, and can do nothing with it.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { browse, follow, press, see, server, sh } from "./common.js";

const UPGRADE = {
  connection: "upgrade", upgrade: "websocket", "sec-websocket-version": "13", "sec-websocket-key": "MDEyMzQ1Njc4OWFiY2RlZg==",
};

/** Sends any headers, as a program can and a page cannot. */
const ask = (url, headers, method = "GET") => new Promise((resolve, reject) => {
  request(url, { method, headers })
    .on("upgrade", (response, socket) => (socket.destroy(), resolve({ status: response.statusCode })))
    .on("response", async (response) => resolve({ status: response.statusCode, text: (await response.toArray()).join("") }))
    .on("error", reject)
    .end();
});

sh("paddock create plans");
let overheard;
const neighbour = createServer(({ headers }, response) => {
  overheard = headers;
  response.setHeader("content-type", "text/html").end(`<a href="${server}/sessions/plans">Back</a>`);
}).listen(9000, "127.0.0.1");
// `ssh -L` puts the dashboard at another port of the laptop in the same way.
const tunnel = spawn("node", ["-e", `const net = require("net");
  net.createServer((near) => near.on("error", () => {}).pipe(net.connect(7420, "127.0.0.1").on("error", () => {})).pipe(near))
    .listen(9001, "127.0.0.1", () => console.log("ready"))`]);
await once(tunnel.stdout, "data");

await browse(async (open) => {
  for (const dashboard of ["http://localhost:9001", server]) {
    const page = await open();
    await page.goto(sh("paddock dashboard").replace(server, dashboard));
    await press(page, "Sign in with this link");
    await see(page, "plans");
    await page.goto(`http://${new URL(dashboard).hostname}:9000`);
    assert.deepEqual(await page.evaluate(() => Object.keys(localStorage)), []);
    assert.doesNotMatch(JSON.stringify(overheard), /pdp_/);

    const value = overheard.cookie.match(/paddock=(\w+)/)[1];
    const forged = { cookie: overheard.cookie, origin: dashboard, "sec-fetch-site": "same-origin" };
    const terminal = "/v1/sessions/plans/terminal?columns=80&rows=24";
    for (const headers of [forged, { ...forged, "paddock-proof": value }, { authorization: `Bearer ${value}` }, { "x-api-key": value }]) {
      for (const path of ["/v1/me", "/v1/events?follow=true", "/e2b/v2/sandboxes"]) {
        assert.equal((await ask(dashboard + path, headers)).status, 401, path);
      }
      assert.equal((await ask(`${dashboard}/v1/tokens`, headers, "POST")).status, 401);
      assert.equal((await ask(dashboard + terminal, { ...headers, ...UPGRADE })).status, 401);
      assert.doesNotMatch((await ask(`${dashboard}/sessions`, headers)).text, /plans|admin/);
    }

    // A bookmark, a reload, a link and the way back all work.
    await page.goto(`${dashboard}/sessions/plans`);
    await page.reload();
    await see(page, "What it may reach");
    assert.equal(await page.title(), "plans · Paddock");
    await follow(page, "Terminal");
    await see(page, "agent@plans");
    await page.goBack();
    await see(page, "What it may reach");

    // Both halves together work, under this host's name alone.
    const proof = await page.evaluate(() => localStorage.getItem("paddock-proof"));
    const whole = { ...forged, "paddock-proof": proof };
    assert.equal((await ask(`${dashboard}/v1/me`, whole)).status, 200);
    assert.equal((await ask(`${dashboard}/v1/me`, { ...whole, cookie: "paddock=none" })).status, 401);
    for (const path of ["/v1/me", "/sessions", "/sign-in"]) {
      assert.equal((await ask(dashboard + path, { ...whole, host: "evil.test", origin: "http://evil.test" })).status, 403, path);
    }

    if (dashboard === server) {
      await page.goto("http://127.0.0.1:9000");
      await follow(page, "Back");
      await see(page, "What it may reach");
    }
    await page.evaluate(() => localStorage.clear());
    await page.goto(`${dashboard}/sessions/plans`, { waitUntil: "commit" });
    await see(page, "paddock dashboard");
  }
}).finally(() => (neighbour.close(), tunnel.kill()));
