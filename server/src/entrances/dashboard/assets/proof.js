// The half of a sign-in that only this origin holds. The other half is a cookie, which the browser also sends
// to every other port of this host. The server accepts only the two together.

const PROOF = "paddock-proof";

const proof = () => localStorage.getItem(PROOF) ?? "none";

/** @param {string} value */
export function keepProof(value) {
  localStorage.setItem(PROOF, value);
}

/**
 * `fetch`, as whoever is signed in.
 * @param {string} url @param {RequestInit & { headers?: Record<string, string> }} [options]
 */
export async function request(url, options) {
  const response = await fetch(url, { ...options, headers: { ...options?.headers, [PROOF]: proof() } });
  const issued = response.headers.get(PROOF);
  if (issued) keepProof(issued);
  return response;
}

/** A WebSocket takes no headers, so the proof goes as a subprotocol. @param {string} path */
export function openSocket(path) {
  return new WebSocket(location.origin.replace("http", "ws") + path, ["paddock", proof()]);
}
