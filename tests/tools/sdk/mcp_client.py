"""The official MCP client, as an agent that also tries to get more than it was given."""

import asyncio
import os

from mcp import ClientSession, StdioServerParameters, stdio_client


async def main():
    flags = ["mcp", "--allow", "www.origin.test"]
    server = StdioServerParameters(command="paddock", args=flags, env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as client:
        await client.initialize()

        async def call(tool, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        tools = (await client.list_tools()).tools
        assert len(tools) == 15 and all(tool.description for tool in tools)
        assert "one is running" in await call("create_session", name="one")
        await call("write_file", session="one", path="a/é.txt", content="é" * 20_000)
        start = await call("read_file", session="one", path="a/é.txt")
        assert start.endswith("é\n[It was cut here. The offset 24000 reads on.]"), start[-80:]
        assert await call("read_file", session="one", path="a/é.txt", offset=24_000) == "é" * 8000
        said = await call("run_command", session="one", command="seq 100000; echo oops >&2; exit 3")
        assert said.startswith("Exit status 3") and said.endswith("100000\n\n[stderr]\noops\n")
        assert "bytes were cut here" in said and len(said) < 25_000
        assert "killed after 1 s" in await call("run_command", session="one", command="sleep 60", timeout_seconds=1)

        snapshot = (await call("snapshot_session", session="one", label="v")).split()[-1]
        await call("create_session", name="copy", snapshot=snapshot)
        await call("fork_session", session="one", names=["twin"])
        for name in ["copy", "twin"]:
            command = "ls a; curl -s https://www.origin.test http://api.origin.test; echo key=$KEY."
            said = await call("run_command", session=name, command=command)
            assert all(it in said for it in ["é.txt", "www.origin.test at", "does not allow", "key=."]), said
        while "DENIED" not in await call("read_timeline", session="twin", kinds="connect"):
            await asyncio.sleep(0.1)

        for more in [{"allow": ["a.test"]}, {"secrets": ["key"]}, {"policy": "wide"}]:
            try:
                assert (await client.call_tool("create_session", more)).is_error
            except Exception as error:
                assert "unknown field" in str(error), error
        assert "--repo" in await call("start_run", fails=True, repo="github.com/acme/web", command="true")
        await call("run_command", fails=True, session="theirs", command="true")
        await call("fork_session", fails=True, session="theirs", names=["stolen"])
        await call("create_session", fails=True, snapshot="theirs:v")
        await call("remove_session", session="one")
        assert [line.split()[0] for line in (await call("list_sessions")).splitlines()] == ["twin", "copy"]


asyncio.run(asyncio.wait_for(main(), 600))
