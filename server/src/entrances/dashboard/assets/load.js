// Fetches the page at this address with the sign-in's proof (see proof.js), which a navigation cannot carry.
//
// The request blocks the parser, and the answer is written into the parser's input. So the page loads as if the
// server had sent it at once: scripts run in order, nothing flashes, and the browser restores the scroll position.

{
  const request = new XMLHttpRequest();
  request.open("GET", location.href, false);
  request.setRequestHeader("paddock-proof", localStorage.getItem("paddock-proof") ?? "none");
  request.send();
  if (new URL(request.responseURL).pathname !== location.pathname) {
    location.replace(request.responseURL);
  } else if (request.getResponseHeader("content-type")?.startsWith("text/html")) {
    document.write(request.responseText);
  } else {
    addEventListener("DOMContentLoaded", () => document.body.append(request.responseText));
  }
}
