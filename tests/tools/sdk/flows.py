"""The E2B SDK's surface, sync and async. The team's default policy allows *.origin.test."""

import asyncio
import io
import os
import subprocess
import time

import e2b
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, SandboxState


def fails(kind, words, call, *arguments, **named):
    try:
        call(*arguments, **named)
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"{call} did not fail")


def until(condition):
    deadline = time.monotonic() + int(os.environ.get("TEST_PATIENCE", 240))
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def status(box, name):
    return box.commands.run(f"curl -s -o /dev/null -w '%{{http_code}}' https://{name}").stdout


def commands(box):
    assert box.commands.run("echo $A $B $PWD", envs={"B": "b"}, cwd="/tmp").stdout == "a b /tmp\n"
    assert [box.commands.run("whoami", user=it).stdout for it in ("root", "user")] == ["root\n", "agent\n"]
    error = fails(e2b.CommandExitException, "oops", box.commands.run, "cat; echo oops >&2; exit 3")
    assert error.exit_code == 3
    assert len(box.commands.run("head -c 20000000 /dev/zero").stdout) == 20_000_000
    fails(e2b.TimeoutException, "", box.commands.run, "sleep 60", timeout=1)
    until(lambda: not box.commands.list())

    cat = box.commands.run("cat", background=True, stdin=True)
    assert [(it.pid, it.args[-1]) for it in box.commands.list()] == [(cat.pid, "cat")]
    cat.disconnect()
    again = box.commands.connect(cat.pid)
    box.commands.send_stdin(cat.pid, "one ")
    if hasattr(box.commands, "stream_input"):
        box.commands.stream_input(cat.pid, [b"tw", b"o"])
    else:
        box.commands.send_stdin(cat.pid, "two")
    box.commands.close_stdin(cat.pid)
    assert again.wait().stdout == "one two"
    sleeper = box.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    assert fails(e2b.CommandExitException, "", sleeper.wait).exit_code == -1
    assert not box.commands.kill(sleeper.pid)

    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def files(box):
    data = os.urandom(40_000_000)
    assert box.files.write("/home/user/a/b.bin", data).name == "b.bin"
    assert box.files.read("a/b.bin", format="bytes") == data
    box.files.write("zipped", "z" * 100_000, gzip=True)
    box.files.write("~/streamed", io.BytesIO(b"s"))
    box.files.write_files([{"path": "a/c/é.txt", "data": "é"}, {"path": "empty", "data": ""}])
    assert [box.files.read(it)[:2] for it in ("zipped", "streamed", "a/c/é.txt", "empty")] == ["zz", "s", "é", ""]
    assert [it.name for it in box.files.list("a", depth=2)] == ["b.bin", "c", "é.txt"]
    info = box.files.get_info("a/b.bin")
    assert (info.size, info.owner, info.permissions) == (len(data), "agent", "-rw-r--r--")
    assert [box.files.make_dir("d"), box.files.make_dir("d")] == [True, False]
    assert box.files.rename("zipped", "new/name").path == "/workspace/new/name"
    box.files.remove("a")
    assert not box.files.exists("a")
    fails(e2b.NotFoundException, "", box.files.read, "a")
    fails(e2b.SandboxException, "denied", box.files.write, "/etc/x", "x")
    fails(e2b.NotFoundException, "", box.files.watch_dir, "a")

    watcher, seen = box.files.watch_dir("d"), []
    box.files.write("d/x", "x")
    box.files.remove("d/x")
    until(lambda: seen.extend((it.type.value, it.name) for it in watcher.get_new_events()) or len(seen) >= 3)
    assert seen == [("create", "x"), ("write", "x"), ("remove", "x")], seen
    watcher.stop()


def life(box):
    box.files.write("mark", "1")
    assert box.pause() and not box.pause() and not box.is_running()
    paused = Sandbox.list(query=SandboxQuery(state=[SandboxState.PAUSED], metadata={"job": "a b&c"}))
    assert [it.sandbox_id for it in paused.next_items()] == [box.sandbox_id]
    assert Sandbox.connect(box.sandbox_id).files.read("mark") == "1"

    snapshot = box.create_snapshot()
    assert [it.snapshot_id for it in box.list_snapshots().next_items()] == [snapshot.snapshot_id]
    copies = [Sandbox.create(snapshot.snapshot_id), *box.fork(count=2)]
    assert [copy.files.read("mark") for copy in copies] == ["1"] * 3
    pages = Sandbox.list(limit=3)
    assert [len(pages.next_items()), len(pages.next_items()), pages.has_next] == [3, 1, False]
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"] == [True, False]
    assert [copies[0].kill(), copies[0].kill()] == [True, False]
    copies[1].set_timeout(1)
    until(lambda: not copies[1].is_running())
    fails(e2b.NotFoundException, "", copies[1].get_info)

    sleepy = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    until(lambda: sleepy.get_info().state == SandboxState.PAUSED)
    assert sleepy.commands.run("echo awake").stdout == "awake\n"
    metric = until(box.get_metrics)[-1]
    assert 0 < metric.disk_used < metric.disk_total and metric.mem_used > 0


def network(box):
    assert [status(box, "www.origin.test"), status(box, "x.a.test")] == ["200", "403"]
    assert status(Sandbox.create(allow_internet_access=False), "www.origin.test") == "403"
    narrow = Sandbox.create(network={"allow_out": ["api.origin.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert [status(narrow, "api.origin.test"), status(narrow, "www.origin.test")] == ["200", "403"]
    narrow.update_network({"deny_out": ["api.origin.test"]})
    assert [status(narrow, "api.origin.test"), status(narrow, "www.origin.test")] == ["403", "200"]
    fails(e2b.SandboxException, "only narrow", narrow.update_network, {"allow_out": ["x.a.test"]})
    fails(e2b.SandboxException, "only narrow", Sandbox.create, network={"allow_out": ["x.a.test"]})
    fails(e2b.SandboxException, "does not support", Sandbox.create, network={"mask_request_host": "a.test"})
    fails(Exception, "does not support", e2b.Volume.create, "cache")


async def asynchronously():
    async with await AsyncSandbox.create() as box:
        results = await asyncio.gather(*(box.commands.run(f"echo {n}") for n in range(8)))
        assert [it.stdout for it in results] == [f"{n}\n" for n in range(8)]
        events = asyncio.Queue()
        watcher = await box.files.watch_dir(".", on_event=events.put_nowait, recursive=True)
        await box.files.write("x", "x")
        assert (await events.get()).name == "x" and await box.files.read("x") == "x"
        await watcher.stop()
        shown = []
        terminal = await box.pty.create(PtySize(rows=24, cols=80), on_data=shown.append)
        await box.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
        await terminal.wait()
        assert b"42" in b"".join(shown)
    assert not await box.is_running()


sandbox = Sandbox.create(envs={"A": "a"}, metadata={"job": "a b&c"}, timeout=3600)
for flow in (commands, files, life, network):
    flow(sandbox)
asyncio.run(asynchronously())
assert subprocess.check_output(["ssh", f"{sandbox.sandbox_id}@gateway", "cat mark"]) == b"1"
assert b"process.start" in subprocess.check_output(["paddock", "audit", sandbox.sandbox_id])
