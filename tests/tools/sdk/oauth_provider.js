// A real OAuth provider whose tokens last 10 s, and at /api a resource that takes only a valid token. The provider
// fails while the file `provider-down` exists. `tokens.log` gets each token that the resource has taken.
import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { createServer } from "node:https";
import Provider from "oidc-provider";

const client = { grant_types: ["client_credentials"], redirect_uris: [], response_types: [], scope: "read" };
const provider = new Provider("https://id.origin.test:9200", {
  clients: [{ ...client, client_id: "paddock", client_secret: "real client+secret" }],
  scopes: ["read"],
  features: { clientCredentials: { enabled: true } },
  ttl: { ClientCredentials: 10 },
  clockTolerance: 0,
});

const tls = { cert: readFileSync("origin.crt"), key: readFileSync("origin.key") };
createServer(tls, async (request, response) => {
  if (request.url !== "/api") {
    return existsSync("provider-down") ? response.writeHead(503).end() : provider.callback()(request, response);
  }
  const token = request.headers.authorization.replace("Bearer ", "");
  if ((await provider.ClientCredentials.find(token))?.scope !== "read") return response.writeHead(401).end("expired\n");
  const earlier = readFileSync("tokens.log", "utf8").trim().split("\n").at(-1);
  appendFileSync("tokens.log", `${token}\n`);
  response.end(`valid ${token}, after ${earlier}\n`);
}).listen(9200, "0.0.0.0", () => console.log("ready"));
