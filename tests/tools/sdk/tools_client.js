// The official TypeScript client, at each address that it is given. tools_client.py does the same.
import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

for (const url of process.argv.slice(2)) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(new (url.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport)(new URL(url)));
  assert.deepEqual((await client.listTools()).tools.map((tool) => tool.name), ["search_code", "create_issue"]);
  for (const [name, isError, words] of [
    ["search_private", true, "deny = search_private"],
    ["delete_repo", true, "paddock allow"],
    ["search_code", false, "search_code did"],
    ["create_issue", false, "create_issue did"],
  ]) {
    const result = await client.callTool({ name, arguments: { text: `typescript ${url}` } }, undefined, { timeout: 600_000 });
    assert(Boolean(result.isError) === isError && result.content[0].text.includes(words), JSON.stringify(result));
  }
  await client.close();
}
