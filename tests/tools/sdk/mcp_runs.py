"""The official MCP client, as an agent that starts runs, and tries for runs that it may not have."""

import asyncio
import os

from mcp import ClientSession, StdioServerParameters, stdio_client


async def main():
    flags = ["mcp", "--repo", "github.com/acme/web", "--budget", "2", "--max-runs", "1"]
    server = StdioServerParameters(command="paddock", args=flags, env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as client:
        await client.initialize()

        async def call(tool, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        for more, words in [
            ({"repo": "github.com/acme/other"}, "must be one of"),
            ({"budget_usd": 3}, "at most $2"),
            ({"pr": True}, "`--pr`"),
        ]:
            assert words in await call("start_run", fails=True, command="true", **more)
        assert "`--agent`" in await call("start_run", fails=True, prompt="Mend it", agent="claude")

        await call("start_run", name="mine", command="echo working; echo new >notes.txt; sleep 600")
        assert "the most" in await call("start_run", fails=True, command="true")
        while "+new" not in (await client.call_tool("read_run_diff", {"run": "mine"})).content[0].text:
            await asyncio.sleep(0.2)
        # The run's session has the forge's token, which the agent's own sessions do not.
        await call("run_command", fails=True, session="mine", command="true")
        await call("cancel_run", run="mine")
        while "mine: cancelled" not in (report := await call("read_run", run="mine", wait=True)):
            pass
        assert "of $2.00" in report and "working" in await call("read_run_log", run="mine")
        assert [line.split()[0] for line in (await call("list_runs")).splitlines()] == ["NAME", "mine"]
        for tool in ["read_run", "read_run_log", "read_run_diff", "cancel_run"]:
            await call(tool, fails=True, run="theirs")


asyncio.run(asyncio.wait_for(main(), 240))
