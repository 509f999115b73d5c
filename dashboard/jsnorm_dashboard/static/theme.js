// Runs before the first paint, so that a chosen theme never flashes the other one.
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;

addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  if (next === system) {
    delete root.dataset.theme;
    delete localStorage.theme;
  } else {
    root.dataset.theme = localStorage.theme = next;
  }
  dispatchEvent(new Event("pagechange"));
});
