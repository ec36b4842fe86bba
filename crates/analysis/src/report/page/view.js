// What the reader has chosen. It is kept in the address, so that a link gives the same view.

// `hidden` has each filter's hidden values, `chosen` each list's value, and `zoom` the ranges of axes, as `latency-x`.
const view = {};

function readView() {
  const given = new URLSearchParams(location.hash.slice(1));
  const withPrefix = (prefix) => [...given].filter(([key]) => key.startsWith(prefix)).map(([key, value]) => [key.slice(prefix.length), value]);
  const ranges = withPrefix("zoom-").map(([axis, ends]) => [axis, ends.split("_").map(Number)]);
  view.workload = Math.max(0, data.workloads.findIndex((_, index) => String(index) === given.get("workload")));
  view.hidden = Object.fromEntries(Object.keys(FILTERS).map((axis) => [axis, new Set(given.getAll(`hide-${axis}`))]));
  if (!given.has("workload")) data.screened_sources.forEach((source) => view.hidden.source.add(String(source)));
  view.chosen = new Map(withPrefix("show-"));
  view.zoom = new Map(ranges.filter(([, ends]) => ends.length === 2 && ends.every(Number.isFinite)));
}

function writeView() {
  const entries = [
    ["workload", view.workload],
    ...Object.entries(view.hidden).flatMap(([axis, values]) => [...values].map((value) => [`hide-${axis}`, value])),
    ...[...view.chosen].map(([id, value]) => [`show-${id}`, value]),
    ...[...view.zoom].map(([axis, ends]) => [`zoom-${axis}`, ends.join("_")]),
  ];
  // A preview may show the page in a frame, which has no address to keep it in.
  if (window === top) history.replaceState(null, "", `#${new URLSearchParams(entries)}`);
}

// Applies a change that the reader made.
function update() {
  writeView();
  draw();
}

function unzoom(charts) {
  for (const { id } of charts) for (const axis of ["x", "y"]) view.zoom.delete(`${id}-${axis}`);
}

// A zoom is of what its chart showed before.
function choose(id, value) {
  view.chosen.set(id, String(value));
  if (id !== "lines") unzoom(byId(id).closest("section").querySelectorAll(".chart"));
  update();
}

function isInZoom(axis, position) {
  const ends = view.zoom.get(axis) ?? [-Infinity, Infinity];
  return Math.min(...ends) <= position && position <= Math.max(...ends);
}

const inWorkload = () => points.filter((point) => point.workload === view.workload);
const isShown = (point) => Object.keys(FILTERS).every((axis) => !view.hidden[axis].has(String(point[axis])));
