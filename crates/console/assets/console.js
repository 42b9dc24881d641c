// Dialogs, forms without a page load, parts that refresh themselves, and live telemetry.
// Markup comes only from the server, which escapes it. A device's data is set as text.
"use strict";

const REFRESH_MILLIS = 3000;
const EVENTS_KEPT = 100;
const FROM_SCRIPT = { "x-console-script": "1" };
const root = document.documentElement;

// Before the first paint, so that the other theme does not flash.
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text);
  // Over clear text there is no clipboard, and the selection has to do.
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(text.textContent);
  button.textContent = "Copied";
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.matches("[data-opens]")) button.nextElementSibling.showModal();
  if (button?.matches("[data-closes]")) button.closest("dialog").close();
  if (button?.matches("[data-copy]")) copy(button);
  if (button?.matches("[data-theme-switch]")) switchTheme();
  if (!target.closest("details.project")) document.querySelector("details.project")?.removeAttribute("open");
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector(".sidebar .search input");
  if (event.key !== "/" || !search || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  search.focus();
});

function go(link) {
  // Going to the same address would only scroll, if it has a fragment.
  if (link === location.pathname + location.search) location.reload();
  else location.assign(link);
}

// A refusal shows inside the form, which keeps what was typed.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  const output = form.querySelector("output");
  if (!output) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  output.replaceChildren();
  try {
    const body = new URLSearchParams(new FormData(form));
    const reply = await fetch(location.href, { method: "POST", headers: FROM_SCRIPT, body });
    if (reply.headers.has("location")) go(reply.headers.get("location"));
    else output.innerHTML = await reply.text();
  } catch {
    output.textContent = "The gateway did not answer, so this may or may not have been done.";
  }
  form.ariaBusy = null;
});

function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  const isScrolled = [...part.querySelectorAll(".scroll, .payload")].some((box) => box.scrollLeft || box.scrollTop);
  return isSelected || isScrolled || part.querySelector("dialog[open], :focus-visible, :active");
}

async function refresh() {
  const [stale, cause] = ["stale", "stale-cause"].map((id) => document.getElementById(id));
  try {
    const reply = await fetch(location.href, { headers: FROM_SCRIPT });
    if (reply.headers.has("location")) return location.reload();
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    stale.hidden = reply.ok;
    if (!reply.ok) cause.textContent = fresh.querySelector(".callout")?.textContent ?? reply.statusText;
    for (const part of document.querySelectorAll("[data-live]")) {
      const replacement = fresh.getElementById(part.id);
      if (replacement && !part.isEqualNode(replacement) && !isInUse(part)) part.replaceWith(replacement);
    }
  } catch {
    stale.hidden = false;
    cause.textContent = "The gateway is not answering.";
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MILLIS);
}

function addEvent(feed, { time, about, payload }) {
  const [item, label, data] = ["li", "small", "pre"].map((tag) => document.createElement(tag));
  label.textContent = `${new Date(time).toLocaleTimeString([], { hourCycle: "h23" })} · ${about}`;
  data.textContent = payload;
  item.append(label, data);
  feed.prepend(item);
  feed.children[EVENTS_KEPT]?.remove();
}

function watchTelemetry(feed) {
  const status = document.getElementById("feed-status");
  const pause = document.getElementById("feed-pause");
  let source = null;
  let isPaused = false;
  // A hidden tab lets go of its stream, since a browser opens only six connections to one host.
  const update = () => {
    source?.close();
    pause.textContent = isPaused ? "Resume" : "Pause";
    status.textContent = isPaused ? "Paused" : "Connecting";
    if (isPaused || document.hidden) return;
    source = new EventSource(feed.dataset.source);
    source.onopen = () => (status.textContent = "Listening");
    source.onerror = () => (status.textContent = source.readyState === EventSource.CLOSED ? "Unavailable" : "Reconnecting");
    source.onmessage = ({ data }) => addEvent(feed, JSON.parse(data));
  };
  pause.addEventListener("click", () => {
    isPaused = !isPaused;
    update();
  });
  document.addEventListener("visibilitychange", update);
  update();
}

// The demo's link carries its token in the fragment, which is sent to no server.
function fillInToken(input) {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  input.value = token;
  history.replaceState(null, "", location.pathname + location.search);
}

document.addEventListener("DOMContentLoaded", () => {
  const feed = document.getElementById("feed");
  const token = document.querySelector("input[name=token]");
  if (feed) watchTelemetry(feed);
  if (token) fillInToken(token);
  // An error page is not asked for again, since each refused call is recorded.
  if (document.querySelector("main > .heading")) setTimeout(keepFresh, REFRESH_MILLIS);
  // On a phone these scroll sideways.
  for (const current of document.querySelectorAll(":is(.sections, .tabs) [aria-current]")) {
    current.parentElement.scrollLeft = current.offsetLeft - 48;
  }
});
