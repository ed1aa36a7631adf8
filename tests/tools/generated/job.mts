// A whole job through the types that openapi-typescript generates, and its client, openapi-fetch.

import assert from "node:assert/strict";
import createClient from "openapi-fetch";
import type { paths } from "./schema.js";

const client = createClient<paths>({
  baseUrl: process.env.PADDOCK_URL,
  headers: { Authorization: `Bearer ${process.env.PADDOCK_TOKEN}` },
});
const path = { session: "job" };
const text = "zażółć\n";

const created = await client.POST("/v1/sessions", {
  params: { query: { wait: true } },
  body: { name: "job", memory_mib: 512 },
});
assert.equal(created.data?.state, "running", created.error?.detail);

const uploaded = await client.PUT("/v1/sessions/{session}/files/content", {
  params: { path, query: { path: "in" } },
  body: text,
  // The client would send any body as JSON.
  bodySerializer: (body) => body,
});
assert.equal(uploaded.error, undefined);
const result = await client.POST("/v1/sessions/{session}/exec", {
  params: { path },
  body: { argv: ["sh", "-c", "cat in in >out; echo done"] },
});
assert.deepEqual([result.data?.exit_code, result.data?.stdout], [0, "done\n"]);
const file = await client.GET("/v1/sessions/{session}/files/content", {
  params: { path, query: { path: "out" } },
  parseAs: "text",
});
assert.equal(file.data, text + text);

const events = await client.GET("/v1/events", { params: { query: path } });
assert.ok(events.data?.items.some((event) => event.kind === "api" && event.action === "session.exec"));

const deleted = await client.DELETE("/v1/sessions/{session}", { params: { path, query: { wait: true } } });
assert.equal(deleted.data?.state, "deleted");
const missing = await client.GET("/v1/sessions/{session}", { params: { path: { session: "none" } } });
assert.equal(missing.error?.code, "not_found");
