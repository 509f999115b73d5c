// Send a write to the REST API once, however often its button is clicked.
import { showToast } from "./toast.js";

const WRITE_BUTTON_SELECTOR = "[data-post], [data-delete], [data-patch] button, [data-uploads] button, #submit";
let isBusy = false;

export async function requestApi(method, url, body, headers = {}) {
  headers = { "Content-Type": "application/json", ...headers };
  const response = await fetch(url, { method, body, headers }).catch(() =>
    Promise.reject(new Error("The service does not respond. It is safe to try again.")),
  );
  const responseBody = await response.json().catch(() => null);
  if (!response.ok) {
    throw Object.assign(new Error(responseBody?.detail ?? response.statusText), { status: response.status });
  }
  return responseBody;
}

// Return the new job. Until a response arrives, a repeat has the same Idempotency-Key, also after
// a reload, so the server returns the job that it has already stored.
export async function createJob(url, body, headers = {}) {
  const storageKey = `pending ${url} ${typeof body === "string" ? body : ""}`;
  // crypto.randomUUID is unavailable over plain HTTP.
  sessionStorage[storageKey] ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  const job = await requestApi("POST", url, body, { ...headers, "Idempotency-Key": sessionStorage[storageKey] });
  if (!job) throw new Error("The response was cut off. It is safe to try again.");
  delete sessionStorage[storageKey];
  return job;
}

// Disable all write buttons during `action`: a refresh may put another one under the pointer.
// If `action` returns a URL, navigate to it.
export async function runAction(action, showError = showToast) {
  if (isBusy) return;
  const focusedElement = document.activeElement;
  setBusy(true);
  try {
    const url = await action();
    if (url) return location.assign(url);
  } catch (error) {
    showError(error.message);
  }
  setBusy(false);
  if (document.activeElement === document.body) focusedElement.focus({ preventScroll: true });
}

function setBusy(value) {
  isBusy = value;
  for (const button of document.querySelectorAll(WRITE_BUTTON_SELECTOR)) button.disabled = value;
}

addEventListener("pagechange", () => setBusy(isBusy));
// A page that the Back button restores would still be busy.
addEventListener("pageshow", ({ persisted }) => persisted && setBusy(false));
