// A team lead's first evening and morning. It leaves a picture of every page in $SCREENSHOTS.
import assert from "node:assert/strict";
import { browse, follow, picture, press, see, send, server, sh, signIn } from "./common.js";

const PROFILE = String.raw`secret = 'anthropic'
command = ['sh', '-c', """curl -sSf https://api.anthropic.com/v1/messages -H x-api-key:$ANTHROPIC_API_KEY -o /dev/null \
  -d '{"model": "claude-opus-5-5", "max_tokens": 100}' && sh"""]`;

await browse(async (open) => {
  const page = await open();
  const visit = async (link, text, name) => {
    await follow(page, link);
    await see(page, text);
    if (name) await picture(page, name);
  };

  await page.goto(server);
  await see(page, "paddock dashboard");
  await picture(page, "sign-in");
  await signIn(page);
  await see(page, "No sessions yet");
  await visit("Policies", "No policies yet", "empty");
  await send(page, "New policy", { name: "web", source: 'presets = ["anthropic"]\nallow = ["www.origin.test"]\n' });
  await press(page, "Make default");
  await see(page, "Unset as default");
  await picture(page, "policies");

  await visit("Sessions", "No sessions yet");
  await send(page, "New session", { name: "not a name" });
  await page.getByRole("alert").getByText("not a name").waitFor();
  await press(page, "Cancel");
  await send(page, "New session", { name: "web", cpus: "1", memory_mib: "0.5" });
  await page.locator("h1 .running").waitFor();
  await visit("Terminal", "agent@web");
  await page.keyboard.type("curl -s https://www.origin.test; curl -s https://docs.origin.test; kept=$((6 * 7)); echo is $kept\n");
  await see(page, "is 42");
  await picture(page, "terminal");

  await visit("Denials", "docs.origin.test:443", "denials");
  await press(page, "Allow docs.origin.test for web");
  await see(page, "allowed now");
  assert.match(sh("ssh web@gateway curl -s https://docs.origin.test"), /^docs.origin.test at/);

  await page.goto(`${server}/sessions/web/terminal`);
  await see(page, "is 42");
  await page.keyboard.type("timeout 2 sha1sum /dev/zero; echo still $kept; exit\n");
  await see(page, "still 42");
  await visit("Recordings", "Play");
  await visit("Play", "is 42", "recording");
  await send(page, "Snapshot", { label: "before-upgrade" });
  await page.locator("#family").getByText("before-upgrade").waitFor();
  await send(page, "Fork", { names: "try-a try-b" });
  await page.locator("#family").getByText("try-b").waitFor();
  await page.locator(".plot").nth(2).waitFor();
  await picture(page, "session");

  await page.goto(`${server}/sessions/web/timeline`);
  await picture(page, "timeline");
  await page.getByLabel("Any verdict").selectOption("denied");
  await press(page, "Filter");
  await page.waitForURL(/verdict=denied/);
  assert.doesNotMatch(await page.locator(".events").innerText(), /www.origin.test/);
  await visit("Summary", "www.origin.test:443", "summary");
  await page.goto(`${server}/sessions/try-a`);
  await press(page, "Pause");
  await page.locator("h1 .paused").waitFor();
  await page.goto(`${server}/sessions/try-b`);
  await press(page, "Delete");
  await page.waitForURL("**/sessions");
  await page.getByRole("link", { name: "try-b" }).waitFor({ state: "detached" });
  await picture(page, "sessions");

  sh(`paddock profile set scripted - <<'END'\n${PROFILE}\nEND`);
  sh("paddock run upgrade-deps --detach --repo github.com/acme/web --check 'test -e lock' -- sh -c 'echo a >b'");
  await visit("Runs", "Succeeded");
  await send(page, "Start a run", {
    "session.name": "fix-notes", repo: "github.com/acme/web", agent: "scripted", prompt: "echo new | tee notes.txt",
    check: "grep new notes.txt", "limits.budget_usd": "5",
  });
  await page.locator("h1 .succeeded").waitFor();
  await see(page, "the check passed");
  assert.match(await page.locator(".tiles").innerText(), /passed[^]*\+1 -1[^]*\$0\.0\d+ of \$5/);
  await picture(page, "run");
  await visit("Transcript", "==> agent", "transcript");
  await visit("Diff", "+new", "diff");
  await visit("Runs", "but the check failed", "runs");

  await visit("Secrets", "api.anthropic.com");
  await send(page, "Set a secret", { name: "stripe", value: "sk-hidden", to: "api.a.test", env: "STRIPE_KEY" });
  await see(page, "STRIPE_KEY");
  await picture(page, "secrets");
  await visit("Templates", "built in");
  await send(page, "Build a template", { name: "tools", "definition.steps": "touch /made" });
  await page.locator(".pill.succeeded").waitFor();
  await picture(page, "templates");
  await visit("Hosts", /\d\w sessions, .* free/, "hosts");
  await visit("Members", "with no quota");
  await send(page, "New user", { name: "security", role: "auditor" });
  await page.getByRole("cell", { name: "security", exact: true }).waitFor();
  await send(page, "Set the quota", { cpus: "16" });
  await see(page, "of 16");
  await picture(page, "members");
  await visit("Keys and tokens", "this one");
  await send(page, "New token", { name: "ci" });
  await see(page, "pdk_");
  assert.match(sh(`PADDOCK_TOKEN=${await page.locator("#reveal pre").innerText()} paddock ls`), /web/);
  await press(page, "Done");
  await picture(page, "account");
  await press(page, "Sign out");
  await page.waitForURL("**/sign-in");

  await signIn(page, "PADDOCK_TOKEN=$(paddock token create it --user security)");
  await visit("web", "What it may reach");
  assert.deepEqual(await page.locator("main").getByRole("button").allInnerTexts(), []);
});
