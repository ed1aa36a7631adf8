import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { browse, see, server, sh, signIn } from "./common.js";

const MARKUP = `"'></td></pre><img id=planted src=x onerror=alert(1)><script>alert(2)</script>\u202e`;

writeFileSync("markup", MARKUP);
writeFileSync("hostile.toml", `# </textarea>${MARKUP.slice(0, -1)}`);
sh(`paddock policy set hostile; paddock create s; paddock cp markup s:page.html
    paddock exec s -- sh -c 'curl -gs --request-target "/$(tr " " + <page.html)" http://denied.test; cat page.html'
    paddock exec s -- echo "$(cat markup)"; paddock exec --tty s -- cat page.html </dev/null
    paddock run r --repo a.test/b --detach -- echo "$(cat markup)"; paddock wait r || true`);

await browse(async (open) => {
  const page = await signIn(await open());
  for (const path of ["timeline", "sessions/s/timeline", `timeline?text=${encodeURIComponent(MARKUP)}`, "timeline?view=summary",
    "denials", "policies", "policies/hostile", "runs", "runs/r", "runs/r?view=transcript", `sessions/${encodeURIComponent(MARKUP)}`]) {
    const response = await page.goto(`${server}/${path}`);
    assert.match(response.headers()["content-security-policy"], /^default-src 'none'; script-src 'self';(?!.*unsafe)/);
    assert.equal(await page.locator("#planted").count(), 0, path);
    assert.doesNotMatch(await page.content(), /\u202e/, path);
  }
  await page.goto(`${server}/sessions/s/timeline`);
  await see(page, "<script>alert(2)</script>");

  // Another port of the same host is the same site, as a guest's forwarded server would be.
  const neighbour = createServer((_, response) => response.end("hello")).listen(9000, "127.0.0.1");
  await page.goto("http://127.0.0.1:9000");
  const socket = await page.evaluate(async (server) => {
    await fetch(`${server}/v1/sessions`, { method: "POST", mode: "no-cors", credentials: "include", body: '{"name": "forged"}' });
    const socket = new WebSocket(`${server.replace("http", "ws")}/v1/sessions/s/terminal?columns=80&rows=24`);
    return new Promise((resolve) => (socket.onopen = socket.onerror = ({ type }) => resolve(type)));
  }, server);
  assert.equal(socket, "error");
  await page.setContent(`<form method=post action="${server}/v1/sessions/s/pause"><button>Go</button></form>`);
  await page.getByRole("button").click();
  await see(page, "only from Paddock's own pages");
  neighbour.close();
  assert.deepEqual(JSON.parse(sh("paddock ls --json")).map((it) => [it.name, it.state]), [["s", "running"]]);
  assert.deepEqual((await page.context().cookies()).map((it) => [it.httpOnly, it.sameSite]), [[true, "Lax"]]);
});
