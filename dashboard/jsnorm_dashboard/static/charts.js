// Draw the figures that the server put in the page. The report holds this file alone, inline.
const LIGHT = { text: "#1b2030", mutedText: "#565e70", grid: "#e9ebf0", line: "#c5cad4", background: "#ffffff" };
const DARK = { text: "#e7eaf0", mutedText: "#a0a8b8", grid: "#272c37", line: "#454c5b", background: "#181c24" };
const CONFIG = { displayModeBar: false, showTips: false, showAxisRangeEntryBoxes: false };
const PNG_SCALE = 3;
const systemDark = matchMedia("(prefers-color-scheme: dark)");
const renderedStates = new WeakMap();
const selectedViews = new WeakMap();

function buildTemplate({ text, mutedText, grid, line, background }, family, size = 12) {
  const axis = {
    automargin: true,
    gridcolor: grid,
    linecolor: line,
    zeroline: false,
    zerolinecolor: line,
    ticklabelstandoff: 6,
    title: { standoff: 10, font: { size } },
  };
  return {
    data: {
      scatter: [{ textfont: { color: text } }],
      heatmap: [{ textfont: { color: text, size: size - 1 }, colorbar: { outlinewidth: 0, title: { font: { size } } } }],
    },
    layout: {
      font: { family, size, color: mutedText },
      title: { font: { size, color: text }, xref: "paper", x: 0.5 },
      paper_bgcolor: background,
      plot_bgcolor: background,
      margin: { l: 8, r: 12, t: 8, b: 8 },
      xaxis: { ...axis, showline: true },
      yaxis: axis,
      legend: { orientation: "h", xref: "container", yref: "container", x: 0, y: 1, yanchor: "top", maxheight: 0.7, tracegroupgap: 0, font: { color: text } },
      hovermode: "closest",
      hoverlabel: { bgcolor: background, bordercolor: line, align: "left", font: { color: text, family } },
      // On a touch screen, a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    },
  };
}

// Estimate the height of the wrapped legend, to add to the plot's height.
function estimateLegendHeight(data, layout, width) {
  const entries = layout.showlegend ? data.filter((trace) => trace.showlegend !== false) : [];
  const widest = 50 + 6.5 * Math.max(0, ...entries.map((trace) => trace.name.length));
  return 19 * Math.ceil(entries.length / Math.max(1, Math.floor((width - 70) / widest)));
}

function readFigure(chart, width) {
  const views = JSON.parse(chart.querySelector("script").textContent);
  const [view, { data, layout }] = views[chart.querySelector("select")?.selectedIndex ?? 0];
  layout.width = width;
  layout.height += estimateLegendHeight(data, layout, width);
  // Plotly keeps the user's zoom and hidden traces for as long as this stays the same.
  layout.uirevision = `${view} at ${location.search}`;
  return { data, layout };
}

async function drawChart(chart) {
  const plot = chart.querySelector(".plot");
  const source = chart.querySelector("script").textContent;
  const viewSelect = chart.querySelector("select");
  // New results can add views ahead of the one that the user chose.
  const selectedIndex = [...(viewSelect?.options ?? [])].findIndex((option) => option.value === selectedViews.get(chart));
  if (viewSelect && viewSelect.selectedIndex !== Math.max(0, selectedIndex)) viewSelect.selectedIndex = Math.max(0, selectedIndex);
  const theme = document.documentElement.dataset.theme ?? (systemDark.matches ? "dark" : "light");
  const state = [theme, plot.clientWidth, selectedIndex, source].join();
  if (!plot.isConnected || renderedStates.get(plot) === state) return;
  if (!renderedStates.has(plot)) resizeObserver.observe(plot);
  renderedStates.set(plot, state);

  const { data, layout } = readFigure(chart, plot.clientWidth);
  const { fontFamily, fontSize } = getComputedStyle(plot);
  layout.template = buildTemplate(theme === "dark" ? DARK : LIGHT, fontFamily, parseFloat(fontSize));
  plot.style.height = `${layout.height}px`;
  const isNew = !plot.data;
  if (plot.layout?.uirevision !== layout.uirevision) plot.classList.remove("zoomed");
  try {
    await Plotly.react(plot, data, layout, CONFIG);
    plot.classList.remove("broken");
  } catch (error) {
    plot.classList.add("broken");
    return reportError(error);
  }
  if (isNew) plot.on("plotly_relayout", (change) => plot.classList.toggle("zoomed", isZoom(change)));
}

const isZoom = (change) => Object.keys(change).some((key) => key.includes("range["));

// One chart at a time, from the top, so that the page stays responsive while they are drawn.
async function drawAllCharts() {
  for (const chart of document.querySelectorAll(".chart")) {
    await drawChart(chart);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

const resizeObserver = new ResizeObserver((changes) => {
  for (const { target } of changes) {
    if (target.isConnected) setTimeout(drawChart, 0, target.closest(".chart"));
  }
});

const isHidden = (trace) => trace.visible === "legendonly";

// Put the caption below the plot, as `charts/printing.py` does.
function addCaption(layout, caption) {
  const lines = caption.match(new RegExp(`\\S.{0,${Math.floor((layout.width - 16) / 5.9)}}(?=\\s|$)`, "g")) ?? [];
  const height = Math.ceil(15.6 * lines.length) + 4;
  layout.height += height + 10;
  layout.title = { text: lines.join("<br>"), xref: "container", x: 8 / layout.width, y: height / layout.height, xanchor: "left", yanchor: "top" };
  layout.margin = { ...layout.margin, b: height + 60 };
}

// Export the current view on a white background, in a widely available font.
function downloadChart(chart, format) {
  const plot = chart.querySelector(".plot");
  const data = structuredClone(plot.data.filter((trace) => !isHidden(trace)));
  const width = chart.matches(".wide") ? 760 : 560;
  const layout = {
    ...structuredClone(plot.layout),
    template: buildTemplate(LIGHT, "Helvetica, Arial, sans-serif"),
    width,
    height: readFigure(chart, width).layout.height,
  };
  addCaption(layout, chart.querySelector("figcaption").innerHTML);
  return Plotly.downloadImage(
    { data, layout },
    { format, filename: chart.id.replace("chart", "jsnorm"), width, height: layout.height, scale: format === "png" ? PNG_SCALE : 1 },
  );
}

// The service renders a PDF, of the current view and without the hidden methods.
function addViewToLink(chart, link) {
  const url = new URL(link.href);
  url.searchParams.set("view", chart.querySelector("select")?.value ?? "");
  url.searchParams.delete("hide");
  for (const group of new Set(chart.querySelector(".plot").data.filter(isHidden).map((trace) => trace.legendgroup))) {
    url.searchParams.append("hide", new DOMParser().parseFromString(group, "text/html").body.textContent);
  }
  link.href = url;
}

addEventListener("click", ({ target }) => {
  const chart = target.closest(".chart");
  if (!chart?.querySelector(".plot").data) return;
  if (target.dataset.export) downloadChart(chart, target.dataset.export);
  if ("pdf" in target.dataset) addViewToLink(chart, target);
  if ("resetZoom" in target.dataset) {
    const plot = chart.querySelector(".plot");
    Plotly.purge(plot);
    renderedStates.delete(plot);
    drawChart(chart);
  }
});
addEventListener("change", ({ target }) => {
  const chart = target.closest(".chart");
  if (!chart) return;
  selectedViews.set(chart, target.value);
  drawChart(chart);
});
addEventListener("pagechange", drawAllCharts);
systemDark.addEventListener("change", drawAllCharts);
drawAllCharts();
