// Synchronize a page with the server when its controls change, and while its jobs run.
import { morphNode } from "./morph.js";
import { showToast } from "./toast.js";

const main = document.querySelector("main");
// The root of the service, with a trailing slash. A proxy may put it under a path prefix.
export const ROOT_PATH = document.querySelector(".brand").pathname;
const OUTAGE_MESSAGE = "The service does not respond, so this page is out of date. It keeps trying.";
const RETRY_INTERVAL_MS = 2000;
let isRetryDue = false;
let latestRefresh = Promise.resolve(true);
let activeController;
let timer;

// Resolves to whether the most recent request succeeded, once the page shows its response.
export function refreshPage({ polling = false } = {}) {
  activeController?.abort();
  clearTimeout(timer);
  const controller = (activeController = new AbortController());
  const startTime = performance.now();
  document.body.classList.toggle("loading", !polling);
  latestRefresh = loadPage(polling, controller.signal).then((succeeded) => {
    if (controller.signal.aborted) return latestRefresh;
    document.body.classList.remove("loading");
    schedulePoll(performance.now() - startTime);
    return succeeded;
  });
  return latestRefresh;
}

async function loadPage(polling, signal) {
  const stateHeader = polling && main.dataset.pageState ? { "X-Page-State": main.dataset.pageState } : {};
  let response, newDocument;
  try {
    const headers = { Accept: "text/html", ...stateHeader };
    response = await fetch(location.href, { headers, cache: "no-store", signal });
    newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return !signal.aborted && markStale(OUTAGE_MESSAGE, true);
  }
  if (response.redirected) {
    location.assign(response.url);
    return false;
  }
  if (!response.ok) {
    const cause = newDocument.querySelector("#message")?.textContent ?? `Error ${response.status}`;
    return markStale(`This page is out of date. ${cause}`, response.status >= 500);
  }
  const wasStale = main.classList.contains("stale");
  if (wasStale) showToast("");
  isRetryDue = false;
  document.title = newDocument.title;
  // Keep the focused control at its screen position when the content above it changes height.
  const focusedControl = polling ? null : document.activeElement.closest("[data-updates] *");
  const top = focusedControl?.getBoundingClientRect().top;
  morphNode(main, newDocument.querySelector("main"));
  if (!polling || wasStale) resetChoices();
  if (focusedControl?.isConnected) scrollBy(0, focusedControl.getBoundingClientRect().top - top);
  dispatchEvent(new Event("pagechange"));
  return true;
}

function markStale(message, canRecover) {
  delete main.dataset.pageState;
  main.classList.add("stale");
  showToast(message, { isPersistent: true });
  isRetryDue = canRecover;
  return false;
}

// A browser ignores the attributes of a control that the user has changed. The server may have
// resolved the query differently, so reset these to what it rendered.
function resetChoices() {
  for (const checkbox of main.querySelectorAll("[type=checkbox]")) checkbox.checked = checkbox.defaultChecked;
  for (const select of main.querySelectorAll("[data-updates] select")) select.selectedIndex = getDefaultIndex(select);
}

const getDefaultIndex = (select) => Math.max(0, [...select.options].findIndex((option) => option.defaultSelected));

// Poll less often if the last request was slow.
function schedulePoll(lastDurationMs = 0) {
  const intervalMs = isRetryDue ? RETRY_INTERVAL_MS : main.dataset.live;
  if (!intervalMs) return;
  const poll = () => (document.hidden ? schedulePoll() : refreshPage({ polling: true }));
  timer = setTimeout(poll, Math.max(intervalMs, Math.min(4 * lastDurationMs, 10_000)));
}

// Write the form's values to the URL, without blanks and defaults, and load that URL.
// The parameter that data-retains names keeps its values.
export function applyForm(form) {
  const currentQuery = [...new URLSearchParams(location.search)];
  const query = new URLSearchParams(currentQuery.filter(([name]) => name === form.getAttribute("data-retains")));
  for (const control of form.elements) {
    const { name, value, type, checked, dataset } = control;
    const isSpecified = "positional" in dataset || (value !== "" && value !== dataset.default);
    if (!name || !isSpecified || (type === "checkbox" && !checked)) continue;
    const groupCheckbox = control.closest("[data-group]")?.querySelector("input");
    if (!groupCheckbox?.checked || groupCheckbox === control) query.append(name, value);
  }
  // Not form.dataset: in a form, that is its field named "dataset".
  return loadQuery(query, form.getAttribute("data-updates"));
}

// `historyMode` is "push" or "replace".
export function loadQuery(query, historyMode) {
  history[`${historyMode}State`](null, "", `${location.pathname}${query.size ? "?" : ""}${query}`);
  requestedSearch = location.search;
  return refreshPage();
}

let requestedSearch = location.search;
addEventListener("popstate", async () => {
  if (requestedSearch === location.search) return;
  requestedSearch = location.search;
  if (!(await refreshPage())) return;
  for (const form of document.querySelectorAll("[data-updates]")) form.reset();
});

// The Back button may restore a page from memory, even after a sign-out.
addEventListener("pageshow", ({ persisted }) => persisted && refreshPage());

// A control may have been changed before this script loaded, or restored by the browser.
function isChanged(control) {
  if (control.type === "checkbox") return control.checked !== control.defaultChecked;
  if (!control.options) return control.name && control.value !== control.defaultValue;
  return control.selectedIndex !== getDefaultIndex(control);
}

schedulePoll();
for (const form of document.querySelectorAll("[data-updates]")) {
  if ([...form.elements].some(isChanged)) applyForm(form);
}
