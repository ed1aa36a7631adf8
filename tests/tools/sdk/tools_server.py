"""An MCP server of the official Python SDK, on three TLS ports. Each call that it gets goes to `tools.log`."""

import asyncio

import uvicorn
from mcp.server.mcpserver import MCPServer


def make() -> MCPServer:
    server = MCPServer("tools")
    for name in ["search_code", "search_private", "create_issue", "delete_repo"]:

        def call(text: str, name: str = name) -> str:
            with open("tools.log", "a") as log:
                print(name, text, file=log)
            return f"{name} did {text}"

        server.add_tool(call, name=name)
    return server


async def main() -> None:
    apps = {
        9101: make().streamable_http_app(host="0.0.0.0"),
        9102: make().streamable_http_app(host="0.0.0.0", json_response=True),
        9103: make().sse_app(host="0.0.0.0"),
    }
    tls = {"ssl_certfile": "origin.crt", "ssl_keyfile": "origin.key"}
    servers = [uvicorn.Server(uvicorn.Config(app, "0.0.0.0", port, **tls)) for port, app in apps.items()]
    await asyncio.gather(*(server.serve() for server in servers))


asyncio.run(main())
