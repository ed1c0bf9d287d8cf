// Every page works without this file. It adds keyboard shortcuts and keeps live pages up to date.

const PAUSE_MS = 1500;
let isPaused = false;

const liveButton = () => document.querySelector("[data-live]");

function showLiveState(state) {
  const button = liveButton();
  if (!button) return;
  button.dataset.live = state;
  button.firstChild.textContent = state;
}

// Changes only what differs, so that focus, selection, scrolling and open sections stay as they are.
function update(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (!(node instanceof Element)) return node.replaceWith(fresh);
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  let cursor = node.firstChild;
  const dropUpTo = (end) => {
    while (cursor !== end) {
      const gone = cursor;
      cursor = cursor.nextSibling;
      gone.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    const match = counterpart(child, cursor);
    if (!match) {
      node.insertBefore(child, cursor);
      continue;
    }
    dropUpTo(match);
    cursor = match.nextSibling;
    update(match, child);
  }
  dropUpTo(null);
}

// An element may be found further on, but text only at `from`: all white space looks alike.
function counterpart(wanted, from) {
  for (let node = from; node; node = wanted instanceof Element ? node.nextSibling : null) {
    if (node.nodeName === wanted.nodeName && node.id === wanted.id) return node;
  }
}

async function refresh() {
  const response = await fetch(location.href);
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isPaused) return;
  document.title = page.title;
  update(document.querySelector("main"), page.querySelector("main"));
}

async function follow() {
  const started = performance.now();
  if (!isPaused && !document.hidden) await refresh().catch(() => showLiveState("Offline"));
  // A slow page is asked for less often, so that watching costs the server little.
  if (liveButton()) setTimeout(follow, Math.min(30000, PAUSE_MS + 5 * (performance.now() - started)));
}

if (liveButton()) setTimeout(follow, PAUSE_MS);

document.addEventListener("click", (event) => {
  if (!event.target.closest("[data-live]")) return;
  isPaused = !isPaused;
  showLiveState(isPaused ? "Paused" : "Live");
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
});

const phone = matchMedia("(max-width: 52rem)");
const fitFilters = () => document.querySelector(".filters")?.toggleAttribute("open", !phone.matches);
phone.addEventListener("change", fitFilters);
fitFilters();
