// An MCP server of the official TypeScript SDK, with both transports on one TLS port. See tools_server.py.
import { appendFileSync, readFileSync } from "node:fs";
import { createServer } from "node:https";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { SSEServerTransport } from "@modelcontextprotocol/sdk/server/sse.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

async function serve(transport) {
  const server = new McpServer({ name: "tools", version: "1" });
  for (const name of ["search_code", "search_private", "create_issue", "delete_repo"]) {
    server.registerTool(name, { inputSchema: { text: z.string() } }, ({ text }) => {
      appendFileSync("tools.log", `${name} ${text}\n`);
      return { content: [{ type: "text", text: `${name} did ${text}` }] };
    });
  }
  await server.connect(transport);
  return transport;
}

const streams = new Map();
const tls = { cert: readFileSync("origin.crt"), key: readFileSync("origin.key") };
createServer(tls, async (request, response) => {
  const url = new URL(request.url, "https://any");
  if (url.pathname === "/sse") {
    const transport = new SSEServerTransport("/messages", response);
    streams.set(transport.sessionId, transport);
    await serve(transport);
  } else if (url.pathname === "/messages") {
    await streams.get(url.searchParams.get("sessionId")).handlePostMessage(request, response);
  } else {
    await (await serve(new StreamableHTTPServerTransport({}))).handleRequest(request, response);
  }
}).listen(9104, "0.0.0.0", () => console.log("ready"));
