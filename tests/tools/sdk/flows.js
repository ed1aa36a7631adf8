// The E2B SDK for JavaScript. Its argument is the package to use.
import assert from "node:assert/strict";

const { Sandbox, CommandExitError, ALL_TRAFFIC } = await import(process.argv[2]);

const job = `a b&c ${process.argv[2]}`;
const box = await Sandbox.create({ envs: { A: "a" }, metadata: { job } });
assert.equal((await box.commands.run("echo $A")).stdout, "a\n");
await assert.rejects(box.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
await assert.rejects(box.commands.connect(99999), /no such process/);
const cat = await box.commands.run("cat", { background: true, stdin: true });
assert.deepEqual((await box.commands.list()).map((it) => it.pid), [cat.pid]);
await box.commands.sendStdin(cat.pid, "hello");
await box.commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "hello");

let shown = "";
const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (bytes) => (shown += Buffer.from(bytes)) });
await box.pty.resize(terminal.pid, { cols: 100, rows: 30 });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /30 100/);

let report;
const firstChange = new Promise((resolve) => (report = resolve));
const watcher = await box.files.watchDir("/home/user", report);
await box.files.write("a.txt", "é");
assert.equal((await firstChange).name, "a.txt");
await watcher.stop();
await box.files.write([{ path: "d/one", data: "1" }, { path: "d/two", data: "2" }]);
await box.files.write("zipped", "z".repeat(1e5), { gzip: true });
assert.deepEqual((await box.files.list("d")).map((it) => it.path), ["/workspace/d/one", "/workspace/d/two"]);
assert.deepEqual([(await box.files.getInfo("zipped")).size, await box.files.exists("none")], [1e5, false]);

await box.pause();
assert.equal(await box.isRunning(), false);
const listed = await Sandbox.list({ query: { metadata: { job }, state: ["paused", "running"] } }).nextItems();
assert.deepEqual(listed.map((it) => [it.sandboxId, it.state]), [[box.sandboxId, "paused"]]);
await Sandbox.connect(box.sandboxId);
const copies = [await Sandbox.create((await box.createSnapshot()).snapshotId), ...(await box.fork())];
assert.deepEqual(await Promise.all(copies.map((copy) => copy.files.read("a.txt"))), ["é", "é"]);

const reaches = async () => (await box.commands.run("curl -s https://www.origin.test")).stdout.startsWith("www");
assert.equal(await reaches(), true);
await box.updateNetwork({ denyOut: [ALL_TRAFFIC] });
assert.equal(await reaches(), false);
await assert.rejects(Sandbox.create({ network: { allowOut: ["x.a.test"], denyOut: [ALL_TRAFFIC] } }), /only narrow/);
await box.setTimeout(60_000);
assert.ok((await box.getInfo()).endAt - Date.now() <= 60_000);
await box.kill();
assert.equal(await box.isRunning(), false);
