// The form that uploads a file of results.
import { delegateEvent } from "./events.js";
import { ROOT_PATH } from "./live.js";
import { createJob, runAction } from "./requests.js";
import { showToastOnNextPage } from "./toast.js";

// The API names an option as `the option severity` or as `unit=percent`. Quoted text is the user's.
const OPTION_PATTERN = /(?<!\w)'[^']*'|\bthe option (\w+)|\b(\w+)=(\w+)/g;

// Replace each option in `message` by the label of its control. Also return those controls.
function translateMessage(form, message) {
  const controls = [];
  const text = message.replace(OPTION_PATTERN, (match, bareName, name = bareName, value) => {
    const control = name && form.elements.namedItem(name);
    if (!control) return match;
    controls.push(control);
    const label = `“${control.labels[0].firstChild.textContent.trim()}”`;
    const option = [...(control.options ?? [])].find((option) => option.value === value);
    return value ? `${label} to “${option?.text ?? value}”` : label;
  });
  return { text, controls };
}

function showError(form, message) {
  const { text, controls } = translateMessage(form, message);
  form.querySelector(".error").textContent = text;
  for (const control of form.elements) control.ariaInvalid = controls.includes(control) ? "true" : null;
}

// A browser refuses to read a file that has changed since it was chosen.
async function checkFile(input) {
  const [file] = input.files;
  const maxMebibytes = Number(input.dataset.maxMebibytes);
  if (file.size > maxMebibytes * 2 ** 20) throw new Error(`The file is larger than the limit of ${maxMebibytes} MiB.`);
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    input.value = "";
    throw new Error("The file has changed or moved since you chose it. Choose it again.");
  }
  return file;
}

delegateEvent("submit", "[data-uploads]", (form, event) => {
  event.preventDefault();
  showError(form, "");
  runAction(
    async () => {
      const file = await checkFile(form.querySelector("[type=file]"));
      const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value.trim()));
      // An archive has a name of its own.
      if (!query.has("name") && !/\.zip$/i.test(file.name)) query.set("name", file.name.replace(/\.\w+$/, "").slice(0, 200));
      const job = await createJob(`${form.getAttribute("data-uploads")}?${query}`, file, { "Content-Type": "text/csv" });
      showToastOnNextPage(translateMessage(form, job.notes.join("\n")).text);
      return `${ROOT_PATH}jobs/${job.id}`;
    },
    (message) => showError(form, message),
  );
});
