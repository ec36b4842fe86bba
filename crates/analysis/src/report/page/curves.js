// Time and bandwidth against size, and the recommendation's time against channels.

const MOST_LINES = 60;
const DASHES = [["solid", ""], ["6px,3px", "6 3"], ["2px,3px", "2 3"], ["9px,3px,2px,3px", "9 3 2 3"]];
// Plotly's name for a marker, and its outline in the legend.
const SYMBOLS = [["circle", "M8 4a4 4 0 0 0 8 0a4 4 0 0 0-8 0"], ["square", "M8 0h8v8H8"], ["diamond", "M12 0l4 4-4 4-4-4"], ["triangle-up", "M12 0l4 8H8"]];

const limited = (name) => (name === "auto" ? "auto, under a limit" : name);

// The ways to make lines: each one's name in the list, and a point's line.
const GROUPINGS = {
  pair: ["algorithm and protocol", (point) => limited(pairText(point))],
  algorithm: ["algorithm", (point) => limited(point.algorithm)],
  protocol: ["protocol", (point) => point.protocol],
  channels: ["channel count", (point) => counted(point.channels, "channel")],
  setting: ["setting", askedText],
  source: ["run, engine or variable", () => "fastest"],
};

// Styles are dealt from all of the workload's points, so that a filter recolours nothing.
function linesOf(all, grouping) {
  const name = (point) => (point.isDefault ? "defaults" : GROUPINGS[grouping][1](point));
  const names = [...new Set(all.map(name))].filter((each) => each !== "defaults").sort(inOrder);
  const sources = valuesOf(all, "source");
  const tuned = new Set(all.filter((point) => !point.isDefault).map((point) => point.source));
  const narrowed = new Set(all.filter((point) => !isShown(point)).map((point) => point.source));
  const colours = palette();
  const style = (point) => {
    const [source, index] = [sources.indexOf(point.source), names.indexOf(name(point))];
    if (grouping === "source") return [colours[source % colours.length], Number(point.isDefault && tuned.has(point.source))];
    if (point.isDefault) return [colour("ink"), source];
    return [colours[index % colours.length], sources.length > 1 ? source : Math.floor(index / colours.length)];
  };
  const shown = all.filter(isShown);
  const isNarrowed = (point) => grouping === "source" && !point.isDefault && narrowed.has(point.source);
  const label = (point) => `${sources.length > 1 ? `${data.sources[point.source]}: ` : ""}${name(point)}${isNarrowed(point) ? " shown" : ""}`;
  const lines = [...groupBy(shown, label)].map(([text, members]) => {
    const [color, dash] = style(members[0]);
    const { source, isDefault } = members[0];
    // A source's fastest cell may be its defaults.
    const candidates = grouping === "source" && !isDefault ? shown.filter((point) => point.source === source) : members;
    return { text, color, dash: dash % DASHES.length, points: fastestBySize(candidates), source, isDefault };
  });
  return lines.sort((a, b) => a.source - b.source || b.isDefault - a.isDefault || inOrder(a.text, b.text));
}

// `scale` turns a point and one of its times into a value on the axis.
function curve(line, scale) {
  const ends = (point) => [point.low, point.high].map((time) => scale(point, time ?? point.time));
  const y = line.points.map((point) => scale(point, point.time));
  const array = line.points.map((point, index) => Math.max(...ends(point)) - y[index]);
  const arrayminus = line.points.map((point, index) => y[index] - Math.min(...ends(point)));
  return {
    name: literal(line.text),
    x: line.points.map((point) => point.bytes),
    y,
    error_y: { array, arrayminus, color: line.color, thickness: 1, width: 0 },
    mode: line.points.length > 80 ? "lines" : "lines+markers",
    line: { color: line.color, dash: DASHES[line.dash][0], width: line.isDefault ? 2.2 : 1.7 },
    marker: { size: line.points.length > 1 ? 5 : 9, symbol: SYMBOLS[line.dash][0] },
    zorder: Number(line.isDefault),
    customdata: line.points.map((point) => point.index),
    hoverinfo: "none",
  };
}

function lineLabel(line) {
  const entry = element("span");
  const stroke = `stroke="${line.color}" stroke-width="2.5" stroke-dasharray="${DASHES[line.dash][1]}"`;
  // A lone point has no dashes to be told by.
  const path = line.points.length > 1 ? `d="M0 4H24" ${stroke}` : `d="${SYMBOLS[line.dash][1]}" fill="${line.color}"`;
  entry.innerHTML = `<svg width="24" height="8" aria-hidden="true"><path ${path}/></svg>`;
  entry.append(line.text);
  return entry;
}

function legendEntry(line, index, lines) {
  const fade = (opacity) => {
    const opacities = lines.map((_, other) => (other === index ? 1 : opacity));
    for (const id of ["latency", "bandwidth"]) Plotly.restyle(id, { opacity: opacities });
  };
  return Object.assign(lineLabel(line), { onmouseenter: () => fade(0.15), onmouseleave: () => fade(1) });
}

// The point under the pointer, and every line's value at its size, with the fastest first.
function showReadout(point, lines, valueText, { clientX, clientY }) {
  const atSize = lines.map((line) => [line, line.points.find((each) => each.bytes === point.bytes)]).filter(([, own]) => own);
  const entry = ([line, own]) => element("div", { className: own === point ? "pointed" : "" }, lineLabel(line), element("span", {}, valueText(own)));
  const entries = atSize.sort(([, a], [, b]) => a.time - b.time).map(entry);
  const list = element("div", { className: "lines" }, ...(entries.length > 1 ? entries : []));
  list.style.columnCount = Math.ceil(entries.length / 30);
  const box = Object.assign(byId("readout"), { hidden: false });
  box.replaceChildren(...describe(point).map((text) => element("p", {}, text)), list);
  const left = clientX < innerWidth / 2 ? clientX + 20 : clientX - 20 - box.offsetWidth;
  box.style.left = `${Math.max(0, Math.min(left, innerWidth - box.offsetWidth))}px`;
  box.style.top = `${Math.max(0, Math.min(clientY + 20, innerHeight - box.offsetHeight))}px`;
}

// Labels at 1, 2 and 5 times a power of ten, or at the powers alone over a wide range. Over a narrow one Plotly chooses.
function timeAxis(drawn) {
  const ends = view.zoom.get("latency-y") ?? drawn.flatMap((point) => [point.low, point.high].map((end) => Math.log10(end ?? point.time)));
  const decades = ends.reduce((a, b) => Math.max(a, b), -Infinity) - ends.reduce((a, b) => Math.min(a, b), Infinity);
  if (!(decades > 0.7)) return { type: "log", tickformat: ",~r" };
  const steps = decades > 3.5 ? [1] : [1, 2, 5];
  const ticks = Array.from({ length: 12 }, (_, power) => steps.map((step) => step * 10 ** (power - 3))).flat();
  return { type: "log", tickvals: ticks, ticktext: ticks.map((tick) => tick.toLocaleString("en")) };
}

function drawCurves(all) {
  const hasSources = valuesOf(all, "source").length > 1;
  const groupings = Object.entries(GROUPINGS).filter(([key]) => key !== "source" || hasSources);
  const usual = new Set(all.map(pairText)).size > 13 ? "algorithm" : "pair";
  const grouping = offer("lines", groupings.map(([key, [text]]) => [key, text]), hasSources ? "source" : usual);
  const possible = linesOf(all, grouping);
  const lines = possible.slice(0, MOST_LINES);
  const drawn = lines.flatMap((line) => line.points);
  const sizes = valuesOf(drawn, "bytes");

  byId("legend").replaceChildren(...lines.map(legendEntry));
  const hasProduct = all[0].alone !== null;
  byId("latency-title").textContent = hasProduct ? "Time for both, the call and the product (µs)" : "Time of one operation (µs)";
  byId("bandwidth-title").textContent = `Bus bandwidth${hasProduct ? " of the same calls alone" : ""} (GB/s)`;
  const rows = () => lines.flatMap((line) => line.points.map((point) => ({ line: line.text, ...cellColumns(point) })));
  const chart = (id, unit, scale, yaxis) => {
    const onHover = (index, event) => showReadout(points[index], lines, (point) => `${figure(scale(point, point.time))} ${unit}`, event);
    plot(id, lines.map((line) => curve(line, scale)), { xaxis: sizeAxis(id, sizes), yaxis, hoverdistance: -1 }, { rows, onHover });
  };
  chart("latency", "µs", (_, time) => time, timeAxis(drawn));
  chart("bandwidth", "GB/s", (point, time) => (hasProduct ? point.busbw : (point.busbw * point.time) / time), { rangemode: "tozero" });
  byId("curves-hint").textContent = [
    lines.length === 0 && "The filters leave no cell.",
    possible.length > lines.length && `Only ${lines.length} of ${possible.length} lines are drawn: narrow the filters.`,
    "A line takes its fastest cell at each size.",
    drawn.some((point) => point.low !== null) && "Whiskers are 95% intervals.",
    "Drag to zoom, and double-click to go back.",
  ].filter(Boolean).join(" ");
}

function drawLimits() {
  if (!byId("limits")) return;
  const { curve, chosen, is_advised: isAdvised, is_weighted: isWeighted } = data.limits;
  // A search leaves a count that it has dropped without a time.
  const limits = curve.filter((point) => point.limits_time_us || point.rules_time_us);
  const x = limits.map((point) => (point.channels === null ? "auto" : String(point.channels)));
  const bars = [["Limit alone", "limits_time_us"], ["With its best rules", "rules_time_us"]].map(([name, field], index) => ({
    type: "bar",
    name,
    x,
    y: limits.map((point) => point[field]),
    marker: { color: index === 0 ? colour("soft") : palette()[0] },
    hovertext: limits.map((point, at) => hover([`Channels: ${x[at]}`, `${name}: ${figure(point[field])} µs`])),
    hoverinfo: "text",
  }));
  const yaxis = { title: { text: isWeighted ? "µs, the workload's total" : "µs, geometric mean", standoff: 6 } };
  const isLabelled = (at) => at % Math.ceil(limits.length / 12) === 0;
  const ticktext = limits.map((point, at) => (isAdvised && point.channels === chosen ? `<b>${x[at]}<br>advised</b>` : isLabelled(at) ? x[at] : ""));
  const xaxis = { type: "category", tickvals: x, ticktext, tickangle: 0, showgrid: false };
  plot("limits", bars.filter((bar) => bar.y.some(Boolean)), { xaxis, yaxis, showlegend: true }, { rows: () => limits });
}
