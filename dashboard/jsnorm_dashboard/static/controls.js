// Event handlers for the controls that only change what a page shows.
import { delegateEvent } from "./events.js";
import { applyForm, loadQuery, ROOT_PATH } from "./live.js";
import { showToast } from "./toast.js";

const DEBOUNCE_MS = 250;
let debounceTimer;

// In a [data-group], the first checkbox stands for all the others.
delegateEvent("input", "[data-group]", (group, { target }) => {
  const [groupCheckbox, ...members] = group.querySelectorAll("input");
  if (target === groupCheckbox) for (const member of members) member.checked = target.checked;
  else groupCheckbox.checked = members.every((member) => member.checked);
});

function markPartialGroups() {
  for (const group of document.querySelectorAll("[data-group]")) {
    const [groupCheckbox, ...members] = group.querySelectorAll("input");
    groupCheckbox.indeterminate = !groupCheckbox.checked && members.some((member) => member.checked);
  }
}
addEventListener("pagechange", markPartialGroups);
markPartialGroups();

delegateEvent("input", "[data-updates]", (form, { target }) => {
  clearTimeout(debounceTimer);
  for (const name of target.dataset.clears?.split(" ") ?? []) {
    for (const checkbox of form.querySelectorAll(`[name=${name}]`)) checkbox.checked = false;
  }
  const isTextInput = target.matches("textarea, input:not([type=checkbox])");
  if (isTextInput) debounceTimer = setTimeout(applyForm, DEBOUNCE_MS, form);
  else applyForm(form);
});

delegateEvent("submit", "[data-updates]", (form, event) => {
  event.preventDefault();
  clearTimeout(debounceTimer);
  applyForm(form);
});

delegateEvent("click", "[data-select]", (button) => {
  const selectedValues = button.dataset.select.split(" ");
  for (const checkbox of button.closest("fieldset").querySelectorAll("input")) {
    checkbox.checked = selectedValues.includes(checkbox.value);
  }
  applyForm(button.form);
});

// The selected jobs are in the URL, so that they outlast a search and a change of page.
delegateEvent("input", "[data-selects-job]", ({ value, checked }) => {
  const query = new URLSearchParams(location.search);
  query.delete("job", value);
  if (checked) query.append("job", value);
  loadQuery(query, "replace");
});

// The list may not show the latest selection yet.
delegateEvent("click", "[data-compares]", () => {
  const jobIds = new URLSearchParams(location.search).getAll("job");
  location.assign(`${ROOT_PATH}compare?job=${jobIds.toSorted((a, b) => a - b)}`);
});

// navigator.clipboard is unavailable over plain HTTP, so use execCommand.
delegateEvent("click", "[data-copy]", (button) => {
  getSelection().selectAllChildren(button.closest("section").querySelector("pre"));
  if (document.execCommand("copy")) showToast("Copied.");
});

export function closeMenu(menu) {
  menu.open = false;
  menu.querySelector("summary").focus();
}

delegateEvent("keydown", ".menu[open]", (menu, { key }) => key === "Escape" && closeMenu(menu));

for (const type of ["pointerdown", "focusin"]) {
  addEventListener(type, ({ target }) => {
    for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
  });
}
