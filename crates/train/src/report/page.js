// Draws the report. Names and samples are the user's text: they enter the page only through `element`, as text nodes.
"use strict";

const { runs, settings } = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls");
const tooltip = document.getElementById("tooltip");

const PALETTE = ["#2f6fde", "#e8710a", "#1a9e6c", "#d1386b", "#8a5cd6", "#0fa3b8", "#a68a00", "#7a8699"];
const USUAL_CHARTS = [
  { metric: "loss", title: "Loss", isLarge: true, isNoisy: true },
  { metric: "val_loss", title: "Validation loss", isLarge: true },
  { metric: "grad_norm", title: "Gradient norm", isNoisy: true },
  { metric: "lr", title: "Learning rate" },
  { metric: "tokens_per_second", title: "Tokens per second", isNoisy: true },
];
let plots = [];

for (const [index, run] of runs.entries()) {
  run.color = PALETTE[index] ?? `hsl(${(index * 137.5) % 360} 60% 50%)`;
  run.isShown = true;
  run.series = new Map(Object.entries(run.series).filter(([, series]) => series.last !== null));
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function row(cellTag, cells) {
  return element("tr", {}, ...cells.map((cell) => element(cellTag, {}, cell)));
}

function runLabel(run) {
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = run.color;
  return element("span", {}, swatch, element("bdi", {}, run.name));
}

function format(value) {
  if (value === undefined || value === null) return "";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
  if (size > 0 && size < 0.01) return Number(value.toPrecision(3)).toExponential();
  return String(Number(value.toPrecision(5)));
}

// Shows a section with `contents`, or removes it if it has nothing to show.
function fill(id, hasContents, ...contents) {
  const section = document.getElementById(id);
  if (hasContents) section.append(...contents);
  else section.remove();
}

function showRuns() {
  const table = document.getElementById("runs");
  table.append(row("th", ["run", "steps", "tokens", "loss", "validation loss", "lowest validation loss"]));
  for (const run of runs) {
    const toggle = element("input", { type: "checkbox", checked: true });
    toggle.onchange = () => {
      run.isShown = toggle.checked;
      drawCharts();
    };

    let steps = run.step.toLocaleString("en");
    if (run.step < run.planned_steps) steps += ` of ${run.planned_steps.toLocaleString("en")}`;
    const validation = run.series.get("val_loss");
    let lowest = "";
    if (validation) {
      const at = validation.points.values.indexOf(Math.min(...validation.points.values));
      lowest = `${format(validation.points.values[at])} at step ${validation.points.steps[at].toLocaleString("en")}`;
    }
    const name = element("label", {}, toggle, " ", runLabel(run));
    table.append(row("td", [name, steps, format(run.tokens), format(run.series.get("loss")?.last), format(validation?.last), lowest]));
  }
}

function showSettings() {
  const rowsOf = (entries) => entries.map(([key, values]) => row("td", [key, ...values]));
  const differing = settings.filter(([, values]) => values.length > 1);
  const shared = settings.filter(([, values]) => values.length === 1);
  const heading = row("th", ["", ...runs.map(runLabel)]);
  fill("differences", differing.length > 0, element("table", {}, heading, ...rowsOf(differing)));
  fill("shared", shared.length > 0, element("table", {}, ...rowsOf(shared)));
}

function showEvents() {
  const rows = runs.flatMap((run) =>
    run.events.map((event) => row("td", [runLabel(run), `step ${event.step.toLocaleString("en")}`, event.text])),
  );
  fill("events", rows.length > 0, element("table", {}, ...rows));
}

// A slider goes through a run's validations, and starts at the last.
function samplesOf(run) {
  const last = run.samples.length - 1;
  const slider = element("input", { type: "range", min: 0, max: last, value: last, ariaLabel: "step" });
  const caption = element("span", {});
  const texts = element("div", {});
  slider.oninput = () => {
    const { step, samples } = run.samples[slider.value];
    const show = ({ prompt, completion }) => element("div", { className: "sample" }, element("b", {}, prompt), completion);
    caption.textContent = `step ${step.toLocaleString("en")}`;
    texts.replaceChildren(...samples.map(show));
  };
  slider.oninput();
  return element("div", {}, runLabel(run), slider, caption, texts);
}

// An exponential moving average, corrected for its start at zero as in Adam.
function smoothed(values, weight) {
  let average = 0;
  return values.map((value, index) => {
    average = weight * average + (1 - weight) * value;
    return average / (1 - weight ** (index + 1));
  });
}

// The index of the value in `sorted` that is nearest to `x`.
function nearest(sorted, x) {
  const after = sorted.findIndex((value) => value >= x);
  if (after < 0) return sorted.length - 1;
  return after > 0 && x - sorted[after - 1] < sorted[after] - x ? after - 1 : after;
}

// Events are known by their step, so their tokens are read off the loss.
function positionOf(run, step, axis) {
  const points = run.series.get("loss")?.points;
  if (axis === "steps" || !points) return step;
  const at = nearest(points.steps, step);
  return (points.tokens[at] * step) / points.steps[at];
}

function drawEvents(plot, shownRuns, axis) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio, 4 * devicePixelRatio]);
  for (const run of shownRuns) {
    ctx.strokeStyle = run.color;
    ctx.beginPath();
    for (const event of run.events) {
      const x = plot.valToPos(positionOf(run, event.step, axis), "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
    }
    ctx.stroke();
  }
  ctx.restore();
}

function showTooltip(plot, event, shownRuns, metric, axis) {
  const x = plot.posToVal(event.clientX - plot.over.getBoundingClientRect().left, "x");
  const lineOf = (run) => {
    const { points } = run.series.get(metric);
    const at = nearest(points[axis], x);
    return element("div", {}, runLabel(run), `: ${format(points.values[at])} at step ${points.steps[at].toLocaleString("en")}`);
  };
  tooltip.replaceChildren(...shownRuns.map(lineOf));
  tooltip.hidden = false;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${event.clientY + 14}px`;
}

function drawChart({ card, metric, isLarge, isNoisy }) {
  const axis = controls.axis.value;
  const shownRuns = runs.filter((run) => run.isShown && run.series.has(metric));
  const isPositive = shownRuns.every((run) => run.series.get(metric).points.values.every((value) => value > 0));

  const faint = [];
  const bold = [];
  for (const run of shownRuns) {
    const { points, means } = run.series.get(metric);
    const trend = means ?? points;
    const weight = isNoisy ? Number(controls.smoothing.value) : 0;
    if (weight > 0 || means) {
      faint.push({ table: [points[axis], points.values], style: { stroke: run.color, alpha: 0.3, points: { show: false } } });
    }
    const hasDots = trend.values.length <= (metric.startsWith("val_") ? 40 : 1);
    const style = { stroke: run.color, width: 1.75, points: { show: hasDots, size: 5, fill: run.color } };
    bold.push({ table: [trend[axis], smoothed(trend.values, weight)], style });
  }
  const lines = [...faint, ...bold];
  if (lines.length === 0) return;

  const theme = getComputedStyle(document.documentElement);
  const axisStyle = {
    stroke: theme.getPropertyValue("--dim"),
    grid: { stroke: theme.getPropertyValue("--line"), width: 1 },
    ticks: { show: false },
    values: (_, ticks) => ticks.map(format),
  };
  const options = {
    width: card.firstChild.clientWidth,
    height: isLarge ? 320 : 210,
    legend: { show: false },
    cursor: { y: false, points: { show: false }, sync: { key: "report" } },
    scales: { x: { time: false }, y: { distr: controls.logarithmic.checked && isPositive ? 3 : 1 } },
    axes: [{ ...axisStyle, size: 28, space: 70 }, { ...axisStyle, size: 56 }],
    series: [{}, ...lines.map((line) => ({ ...line.style, spanGaps: true }))],
    hooks: { draw: [(plot) => drawEvents(plot, shownRuns, axis)] },
  };
  const plot = new uPlot(options, uPlot.join(lines.map((line) => line.table)), card);
  plot.over.onmousemove = (event) => showTooltip(plot, event, shownRuns, metric, axis);
  plot.over.onmouseleave = () => (tooltip.hidden = true);
  plots.push(plot);
}

function makeCharts() {
  const metrics = new Set(runs.flatMap((run) => [...run.series.keys()]));
  const usual = USUAL_CHARTS.filter(({ metric }) => metrics.delete(metric));
  const others = [...metrics].map((metric) => ({ metric, title: metric, isNoisy: !metric.startsWith("val_") }));
  return [...usual, ...others].map((chart) => {
    const card = element("section", { className: chart.isLarge ? "card large" : "card" }, element("h2", {}, chart.title));
    document.getElementById("charts").append(card);
    return { ...chart, card };
  });
}

function drawCharts() {
  for (const plot of plots) plot.destroy();
  plots = [];
  for (const chart of charts) drawChart(chart);
}

showRuns();
showSettings();
showEvents();
const sampledRuns = runs.filter((run) => run.samples.length > 0);
fill("samples", sampledRuns.length > 0, ...sampledRuns.map(samplesOf));
const charts = makeCharts();
drawCharts();
controls.oninput = drawCharts;
addEventListener("resize", drawCharts);
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
