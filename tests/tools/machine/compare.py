"""Runs each line of commands.txt on a stock Debian server and in the session `box`, and prints the differences.

Started on a testbed's laptop, as `compare.py PID`, with the pid of the stock server's first process.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

MARK = "@@next "
# Generous, for the emulated host.
COMMAND_LIMIT_SECONDS = 120


class Result(NamedTuple):
    status: str
    stdout: str
    stderr: str


class Machine(NamedTuple):
    destination: str
    ssh_config: str
    is_session: bool

    def ssh(self, *arguments: str, flag: str = "-T") -> list[str]:
        return ["ssh", "-F", self.ssh_config, flag, "-o", "LogLevel=error", self.destination, *arguments]

    def way_in(self, way: str, script: str) -> list[str]:
        """A stock server has only SSH, so SSH is what `paddock exec` is compared with."""
        if way == "laptop":
            return ["env", f"M={self.destination}", f"F=-F{self.ssh_config}", "bash", "-c", script]
        subprocess.run(self.ssh(f"cat >/tmp/{way}.sh"), input=script.encode(), check=True)
        if way == "exec" and self.is_session:
            return ["paddock", "exec", "box", "--", "bash", f"/tmp/{way}.sh"]
        return self.ssh("bash", f"/tmp/{way}.sh", flag="-tt" if way == "terminal" else "-T")

    def run(self, way: str, commands: list[str]) -> list[Result]:
        """One connection serves all the commands, and each inherits that connection's own descriptors."""
        limit = f"timeout {'--foreground' if way == 'terminal' else ''} {COMMAND_LIMIT_SECONDS}"
        script = "".join(
            f'cd "$(mktemp -d)"; {limit} bash -eo pipefail -c {shlex.quote(line)}\n'
            f'echo "{MARK}$?"; [ -t 2 ] || echo "{MARK}0" >&2\n'
            for line in commands
        )
        # A terminal's input stays open, as a person's does.
        reader, writer = os.pipe()
        with tempfile.TemporaryDirectory() as scratch, open(reader) as keyboard, open(writer, "w"):
            done = subprocess.run(
                self.way_in(way, script),
                stdin=keyboard if way == "terminal" else subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="backslashreplace",
                env={**os.environ, "TERM": "xterm-256color", "TMPDIR": scratch},
            )
        outputs = re.findall(rf"(.*?){MARK}(\d+)\n", done.stdout, re.DOTALL)
        errors = done.stderr.split(f"{MARK}0\n") + [""] * len(commands)
        if len(outputs) != len(commands):
            sys.exit(f"{self.destination} stopped at: {commands[len(outputs)]}\n{done.stderr[-2000:]}")
        return [Result(status, stdout, stderr) for (stdout, status), stderr in zip(outputs, errors)]


def read_commands() -> dict[str, list[str]]:
    by_way: dict[str, list[str]] = {}
    ways: list[str] = []
    for line in Path(__file__).with_name("commands.txt").read_text().splitlines():
        if heading := re.fullmatch(r"== .*: ([a-z ]+)", line):
            ways = heading[1].split()
        elif line and not line.startswith("#"):
            for way in ways:
                by_way.setdefault(way, []).append(line)
    return by_way


def stock_server(pid: str) -> Machine:
    config = Path("stock/ssh_config").absolute()
    config.write_text(
        f"IdentityFile {config.parent}/key\nUserKnownHostsFile {config.parent}/known_hosts\n"
        f"StrictHostKeyChecking accept-new\nLogLevel error\n"
        f"ProxyCommand nsenter --target {pid} --all nc -N 127.0.0.1 22\n"
    )
    return Machine("agent@stock", str(config), is_session=False)


def main() -> None:
    machines = [stock_server(sys.argv[1]), Machine("box@gateway", "/root/.ssh/config", is_session=True)]
    compared = 0
    failures = 0
    for way, commands in read_commands().items():
        with ThreadPoolExecutor() as pool:
            results = pool.map(lambda machine: machine.run(way, commands), machines)
        for command, stock, session in zip(commands, *results):
            compared += 1
            if stock.status != "0" or stock != session:
                failures += 1
                print(f"{way}: {command}\n  stock:   {stock}\n  session: {session}", flush=True)
    print(f"{failures} of {compared} differ")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
