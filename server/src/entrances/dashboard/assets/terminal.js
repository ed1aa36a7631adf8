// A session's terminal, or the playback of a recording. Both show a guest's bytes, which xterm.js
// only draws: it has no clipboard add-on here, and follows no link.

import { openSocket, request } from "./proof.js";
import { FitAddon } from "./xterm-fit.js";
import { Terminal } from "./xterm.js";

const RECONNECT_MS = 2000;
const LONGEST_PAUSE_SECONDS = 2;
const LARGEST_SIDE = 500;
/** xterm.js drops what it cannot keep up with, so past this the screen is drawn afresh instead. */
const MAX_UNDRAWN_BYTES = 8 << 20;

const element = /** @type {HTMLElement} */ (document.getElementById("terminal"));
const terminal = new Terminal({
  fontFamily: "ui-monospace, Menlo, Consolas, monospace",
  fontSize: 14,
  scrollback: 5000,
  theme: { background: "#101513" },
  linkHandler: { activate() {} },
  disableStdin: !element.dataset.socket,
});
terminal.open(element);

/** @param {string} path */
function logIn(path) {
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  fit.fit();
  new ResizeObserver(() => fit.fit()).observe(element);
  terminal.attachCustomKeyEventHandler((event) => event.key !== "F6" || (terminal.blur(), false));

  /** @type {WebSocket} */
  let socket;
  let hasEnded = false;
  let undrawn = 0;
  const send = (/** @type {string | Uint8Array<ArrayBuffer>} */ message) => socket.readyState === WebSocket.OPEN && socket.send(message);
  const connect = () => {
    hasEnded = false;
    socket = openSocket(`${path}?columns=${terminal.cols}&rows=${terminal.rows}`);
    socket.binaryType = "arraybuffer";
    socket.onclose = () => hasEnded || setTimeout(connect, RECONNECT_MS);
    socket.onmessage = ({ data }) => {
      if (typeof data !== "string") {
        undrawn += data.byteLength;
        if (undrawn > MAX_UNDRAWN_BYTES) socket.close();
        return terminal.write(new Uint8Array(data, 1), () => (undrawn -= data.byteLength));
      }
      const { type, detail } = JSON.parse(data);
      if (type === "exit" || type === "error") {
        hasEnded = true;
        terminal.write(`\r\n[${detail ?? "The shell has ended"}. Press Enter for a new one.]\r\n`);
      }
    };
  };
  terminal.onData((keys) => (hasEnded ? keys === "\r" && connect() : send(new TextEncoder().encode(keys))));
  terminal.onResize(({ cols, rows }) => send(JSON.stringify({ type: "resize", columns: cols, rows })));
  connect();
  terminal.focus();
}

/** @param {string} path */
async function play(path) {
  const response = await request(path);
  if (!response.ok) return terminal.write((await response.json()).detail);
  // The last line may have been cut by a crash.
  const [header, ...frames] = (await response.text()).split("\n").slice(0, -1).map((line) => JSON.parse(line));
  const [button, position, speed] = ["play", "position", "speed"].map(
    (id) => /** @type {HTMLInputElement} */ (document.getElementById(id)),
  );
  const resize = (/** @type {number[]} */ [columns, rows]) =>
    terminal.resize(Math.min(columns || 80, LARGEST_SIDE), Math.min(rows || 24, LARGEST_SIDE));
  let shown = 0;
  let timer = 0;

  /** @param {number} count How many frames to have shown. */
  const showUpTo = (count) => {
    if (count < shown || shown === 0) {
      terminal.write("\x1bc", () => resize([header.width, header.height]));
      shown = 0;
    }
    for (const [, kind, text] of frames.slice(shown, count)) {
      if (kind === "r") terminal.write("", () => resize(text.split("x").map(Number)));
      else terminal.write(text);
    }
    position.valueAsNumber = shown = count;
  };
  const pause = () => {
    clearTimeout(timer);
    button.textContent = "Play";
  };
  const step = () => {
    showUpTo(shown < frames.length ? shown + 1 : 1);
    if (shown >= frames.length) return pause();
    const seconds = Math.min(frames[shown][0] - frames[shown - 1][0], LONGEST_PAUSE_SECONDS);
    timer = setTimeout(step, (seconds * 1000) / Number(speed.value));
    button.textContent = "Pause";
  };
  position.max = String(frames.length);
  position.oninput = () => (pause(), showUpTo(position.valueAsNumber));
  button.onclick = () => (button.textContent === "Play" ? step() : pause());
  step();
}

if (element.dataset.socket) logIn(element.dataset.socket);
if (element.dataset.cast) await play(element.dataset.cast);
