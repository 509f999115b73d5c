const container = document.querySelector("#toast");
let timer;

// Show a message for as long as it takes to read; an empty one clears it.
export function showToast(message, { isPersistent = false } = {}) {
  clearTimeout(timer);
  // Setting the same text again would make a screen reader repeat it.
  if (container.textContent !== message) container.textContent = message;
  if (!isPersistent) timer = setTimeout(() => container.replaceChildren(), 2000 + 200 * message.length);
}

export function showToastOnNextPage(message) {
  sessionStorage.toast = message;
}

showToast(sessionStorage.toast ?? "");
delete sessionStorage.toast;
container.addEventListener("click", () => showToast(""));
