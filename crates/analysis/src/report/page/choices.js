// The map of sizes against channel counts, and the table of the best choice at each size.

const MOST_TABLE_ROWS = 500;
// The losses at which the map has its colours. The scale between them is that of a logarithm.
const LOSS_TICKS = [0, 0.1, 0.3, 1];

// Where a loss lies among the ticks, from 0 to 3.
function lossLevel(loss) {
  const above = LOSS_TICKS.findIndex((tick) => tick > loss);
  if (above < 0) return LOSS_TICKS.length - 1;
  return above - 1 + (loss - LOSS_TICKS[above - 1]) / (LOSS_TICKS[above] - LOSS_TICKS[above - 1]);
}

const lossText = (loss) => (loss === 0 ? "best" : loss < 1 ? `+${(100 * loss).toFixed(0)}%` : `${(1 + loss).toFixed(1)}×`);

// The best and the defaults are taken from `all`, whatever the filters hide.
function drawChoices(all) {
  const shown = all.filter(isShown);
  byId("choices").hidden = shown.length === 0;
  if (shown.length === 0) return;
  const best = new Map(fastestBySize(all).map((point) => [point.bytes, point]));
  const lossOf = (point) => point.time / best.get(point.bytes).time - 1;
  byId("choices-caveat").hidden = shown.length === all.length;
  const hasChoice = best.size < all.length;
  byId("choices-title").textContent = hasChoice ? "The best choice at each size" : "The time at each size";
  byId("map").parentElement.hidden = byId("choices-hint").hidden = !hasChoice;
  if (hasChoice) drawMap(shown, lossOf);
  drawBest(shown, all, lossOf, hasChoice);
}

function drawMap(shown, lossOf) {
  byId("map-title").textContent = `What each channel count loses against the best${shown[0].alone === null ? "" : " time for both"}`;
  const columns = bySize(shown);
  const counts = valuesOf(shown, "channels");
  // For each channel count and size: the fastest point, and its loss against the best of that size.
  const grid = counts.map((count) =>
    columns.map((candidates) => {
      const point = candidates.find((candidate) => candidate.channels === count);
      return point && { point, loss: lossOf(point) };
    }),
  );
  const each = (value) => grid.map((line) => line.map((cell) => (cell ? value(cell) : null)));
  const room = (byId("map").clientWidth - 160) / columns.length;
  const label = ({ point, loss }) => {
    const choice = literal(point.algorithm === "auto" ? ranText(point).split(",")[0] || "auto" : pairText(point));
    return room > 6.2 * choice.length && counts.length < 12 ? `<b>${lossText(loss)}</b><br>${choice}` : lossText(loss);
  };
  const map = {
    type: "heatmap",
    z: each(({ loss }) => lossLevel(loss)),
    zmin: 0,
    zmax: LOSS_TICKS.length - 1,
    colorscale: colour("heat").split(" ").map((color, index) => [index / (LOSS_TICKS.length - 1), color]),
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: [...LOSS_TICKS.keys()], ticktext: LOSS_TICKS.map(lossText) },
    xgap: room > 8 ? 2 : 0,
    ygap: 2,
    text: each(label).map((line) => line.map((text) => text ?? "")),
    texttemplate: room > 32 && counts.length <= 36 ? "%{text}" : "",
    textfont: { color: colour("ink"), size: 11 },
    hovertext: each(({ point, loss }) => hover([...describe(point), `Against the best: ${lossText(loss)}`])),
    hoverinfo: "text",
    hoverongaps: false,
  };
  byId("map").style.height = `${Math.min(640, Math.max(130, 40 + 40 * counts.length))}px`;
  const yaxis = { title: { text: "channels", standoff: 6 }, tickvals: [...counts.keys()], ticktext: counts, showgrid: false };
  const rows = () => grid.flat().filter(Boolean).map(({ point, loss }) => ({ ...cellColumns(point), loss_percent: 100 * loss }));
  plot("map", [map], { xaxis: columnAxis("map", columns.map(([best]) => best.bytes)), yaxis: { ...yaxis, fixedrange: true } }, { rows });
}

// Settings that ran alike are one choice.
const choiceOf = (point) => `${ranText(point) || askedText(point)} ${point.threads}`;

function ties([best, ...others]) {
  if (best.high === null) return "";
  const tied = new Set(others.filter((other) => other.low !== null && other.low <= best.high).map(choiceOf));
  tied.delete(choiceOf(best));
  return tied.size;
}

function drawBest(shown, all, lossOf, hasChoice) {
  const [isNarrowed, hasProduct] = [shown.length < all.length, all[0].alone !== null];
  const defaults = new Map(all.filter((point) => hasChoice && point.isDefault).map((point) => [point.bytes, point]));
  const own = (best) => defaults.get(best.bytes);
  const gain = (best) => {
    // Two times of one thing differ only by noise.
    if (own(best) === best || (ranText(best) && choiceOf(own(best)) === choiceOf(best))) return "same choice";
    // As in a sweep's own table, there is none if the run cannot tell the two apart.
    const isTied = best.low !== null && own(best).low !== null && own(best).low <= best.high && best.low <= own(best).high;
    const ratio = isTied ? 1 : own(best).time / best.time;
    return element("span", { className: ratio > 1.05 && best.low !== null ? "gain" : "" }, `${ratio.toFixed(2)}×`);
  };
  // A heading, whether it is one of numbers, and a field from the candidates of a size.
  const columns = [
    ["Size", true, ([best]) => sizeText(best.bytes)],
    [!hasChoice ? "Setting" : isNarrowed ? "Fastest shown" : "Fastest", false, ([best]) => ranText(best) || `${best.isDefault ? "" : "asked for "}${askedText(best)}`],
    ["Against the best", true, ([best]) => (isNarrowed ? lossText(lossOf(best)) : "")],
    [hasProduct ? "Time for both (µs)" : "Time (µs)", true, ([best]) => figure(best.time)],
    ["Interval", true, ([best]) => intervalText(best)],
    ["Bus GB/s", true, ([best]) => (hasProduct ? "" : figure(best.busbw))],
    ["Ties", true, hasChoice ? ties : () => ""],
    ["The defaults ran", false, ([best]) => (own(best) ? ranText(own(best)) : "")],
    ["Their time", true, ([best]) => (own(best) ? figure(own(best).time) : "")],
    ["Gain", true, ([best]) => (own(best) ? gain(best) : "")],
    ["", false, ([best]) => (data.timelines[best.index] ? button("timeline", () => goToTimeline(best)) : "")],
  ];
  const sizes = bySize(shown);
  const rows = sizes.slice(0, MOST_TABLE_ROWS).map((candidates) => columns.map(([, , field]) => field(candidates)));
  const filled = [...columns.keys()].filter((column) => rows.some((row) => row[column] !== ""));
  const line = (tag, fields) =>
    element("tr", {}, ...filled.map((column) => element(tag, { className: columns[column][1] ? "number" : "" }, fields[column])));
  const cut = sizes.length > rows.length ? [element("caption", {}, `The first ${rows.length} of ${sizes.length} sizes`)] : [];
  const head = element("thead", {}, line("th", columns.map(([heading]) => heading)));
  byId("best").replaceChildren(...cut, head, element("tbody", {}, ...rows.map((row) => line("td", row))));
}
