"""The official Python client, at each address that it is given. tools_client.js does the same."""

import asyncio
import sys

from mcp import Client
from mcp.client.sse import sse_client


async def use(url: str) -> None:
    async with Client(sse_client(url) if url.endswith("/sse") else url) as client:
        listed = [tool.name for tool in (await client.list_tools()).tools]
        assert listed == ["search_code", "create_issue"], listed
        for tool, is_error, words in [
            ("search_private", True, "deny = search_private"),
            ("delete_repo", True, "paddock allow"),
            ("search_code", False, "search_code did"),
            ("create_issue", False, "create_issue did"),
        ]:
            result = await client.call_tool(tool, {"text": f"python {url}"})
            assert bool(result.is_error) == is_error and words in str(result.content), result


for address in sys.argv[1:]:
    asyncio.run(use(address))
