// Event handlers for the buttons and forms that submit, cancel, retry, edit and delete jobs.
import { closeMenu } from "./controls.js";
import { delegateEvent } from "./events.js";
import { applyForm, refreshPage, ROOT_PATH } from "./live.js";
import { createJob, requestApi, runAction } from "./requests.js";

const DOUBLE_CLICK_MS = 600;
const INVALID_CONTROL_SELECTOR = "[aria-invalid]:not(fieldset), [aria-invalid] input";
// By input, its stored value when the user started to edit it. Polling updates `defaultValue`.
const valuesBeforeEdit = new Map();

delegateEvent("click", "[data-post]", ({ dataset }, { detail: clickCount }) => {
  if (clickCount > 1) return;
  runAction(async () => {
    if (dataset.body) return `${ROOT_PATH}jobs/${(await createJob(dataset.post, dataset.body)).id}${dataset.query}`;
    try {
      await requestApi("POST", dataset.post);
    } finally {
      await refreshPage();
    }
    // Cancel has become Retry, or the reverse.
    await new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_MS));
  });
});

delegateEvent("click", "[data-delete]", ({ dataset }) => {
  if (!confirm(dataset.confirm)) return;
  runAction(async () => {
    await requestApi("DELETE", dataset.delete).catch((error) => error.status === 404 || Promise.reject(error));
    if ("leavesPage" in dataset) return ROOT_PATH;
    await refreshPage();
  });
});

delegateEvent("submit", "#spec", (form) => {
  const button = form.querySelector("#submit");
  // Enter in a field only validates the spec: it must not submit a long job.
  if (!button || document.activeElement.matches("input, select")) return;
  runAction(async () => {
    if (!(await applyForm(form))) return;
    if (button.dataset.body) return `${ROOT_PATH}jobs/${(await createJob(button.dataset.url, button.dataset.body)).id}`;
    const invalidControls = [...form.querySelectorAll(INVALID_CONTROL_SELECTOR)];
    invalidControls.find((control) => control.checkVisibility())?.focus();
  });
});

// As in CSV, a tag in double quotes may contain commas.
function parseTags(text) {
  const matches = text.matchAll(/"((?:[^"]|"")*)"(?=\s*(?:,|$))|[^,\s][^,]*/g);
  return [...matches].map(([tag, quoted]) => (quoted?.replaceAll('""', '"') ?? tag).trim()).filter(Boolean);
}

// Return only what the user has changed, so that a change from another tab is not overwritten.
function collectChanges(form) {
  const changes = {};
  for (const input of form.querySelectorAll("[name]")) {
    const oldValue = "suggested" in input.dataset ? "" : (valuesBeforeEdit.get(input) ?? input.value);
    if (input.value === oldValue) continue;
    if (input.name === "tags") {
      const [oldTags, newTags] = [oldValue, input.value].map(parseTags);
      changes.add_tags = newTags.filter((tag) => !oldTags.includes(tag));
      changes.remove_tags = oldTags.filter((tag) => !newTags.includes(tag));
    } else if (input.value) {
      changes[input.name] = input.value;
    }
  }
  return changes;
}

delegateEvent("input", "[data-patch] [name]", (input) => {
  if (!valuesBeforeEdit.has(input)) valuesBeforeEdit.set(input, input.defaultValue ?? "");
});

delegateEvent("submit", "[data-patch]", (form, event) => {
  event.preventDefault();
  runAction(async () => {
    await requestApi("PATCH", form.getAttribute("data-patch"), JSON.stringify(collectChanges(form)));
    for (const input of form.elements) valuesBeforeEdit.delete(input);
    if (form.closest(".menu")) closeMenu(form.closest(".menu"));
    await refreshPage();
    form.reset();
  });
});
