// A certified OpenID provider, which insists on PKCE. Any login works, and is that account's address.
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import Provider from "oidc-provider";

const provider = new Provider("https://id.origin.test:9443", {
  clients: [{ client_id: "paddock", client_secret: "shared", redirect_uris: ["http://127.0.0.1:7420/sign-in/callback"] }],
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, email: sub, email_verified: !sub.startsWith("unverified") }) }),
});
const [cert, key] = [process.env.TESTBED_CERT, process.env.TESTBED_KEY].map((file) => readFileSync(file));
createServer({ cert, key }, provider.callback()).listen(9443, () => console.log("ready"));
