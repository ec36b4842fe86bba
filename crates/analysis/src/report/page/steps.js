// Time by phase, and the timeline of one operation.

// Each phase's meaning, in the order of the colours in `--phases`: strong for work, and pale for waits.
const PHASES = {
  "kernel move": "moving data",
  "kernel recv_wait": "waiting for data",
  "kernel send_wait": "waiting for credit",
  "kernel dep_wait": "waiting for a lane",
  "kernel unsplit": "in NCCL's kernel",
  "proxy send_gpu_wait": "send: waiting for the kernel",
  "proxy send_peer_wait": "send: waiting for credit",
  "proxy send_wire": "send: on the wire",
  "proxy recv_wait": "receive: waiting for data",
  "proxy recv_flush": "receive: flush",
  "proxy recv_gpu_wait": "receive: waiting for the kernel",
};
// A proxy's steps overlap, as many as a connection has slots.
const PROXY_SLOTS = 8;
const MOST_TRACKS_AT_FIRST = 32;

function phaseStyles() {
  const colours = colour("phases").split(" ");
  return Object.entries(PHASES).map(([key, text], place) => {
    const index = data.phases.findIndex((phase) => phase.join(" ") === key);
    return { index, source: data.phases[index][0], text, marker: { color: colours[place], line: { width: 0 } } };
  });
}

function drawBreakdown(shown) {
  // NCCL's kernels have one phase, whose share says nothing.
  const styles = phaseStyles().filter((phase) => data.phases[phase.index][1] !== "unsplit");
  const spent = (point, phase) => data.phase_ns[point.index]?.[phase.index] ?? 0;
  const traced = shown.filter((point) => styles.some((phase) => spent(point, phase) > 0));
  byId("steps").hidden = traced.length === 0;
  if (traced.length === 0) return;
  const settings = [...groupBy(traced, (point) => withSource(point, askedText(point)))].sort(([a], [b]) => inOrder(a, b));
  const choices = new Map([...groupBy(traced, (point) => withSource(point, "the fastest shown at each size")), ...settings]);
  const chosen = fastestBySize(choices.get(offer("steps-of", [...choices.keys()].map((text) => [text, text]))));
  const charts = ["kernel", "proxy"].map((id) => {
    const phases = styles.filter((phase) => phase.source === id && chosen.some((point) => spent(point, phase) > 0));
    byId(id).parentElement.hidden = phases.length === 0;
    return [id, phases];
  });
  for (const [id, phases] of charts.filter(([, phases]) => phases.length > 0)) {
    const share = (point, phase) => (100 * spent(point, phase)) / phases.reduce((sum, each) => sum + spent(point, each), 0);
    const bars = phases.map((phase) => ({
      type: "bar",
      name: phase.text,
      marker: phase.marker,
      y: chosen.map((point) => share(point, phase)),
      customdata: chosen.map((point) => point.index),
      hovertext: chosen.map((point) => hover([`${share(point, phase).toFixed(1)}% ${phase.text}`, ...describe(point)])),
      hoverinfo: "text",
    }));
    const xaxis = columnAxis(id, chosen.map((point) => point.bytes));
    const yaxis = { range: [0, 100], ticksuffix: "%", fixedrange: true };
    const rows = () => chosen.flatMap((point) => phases.map((phase) => ({ ...cellColumns(point), phase: phase.text, share_percent: share(point, phase) })));
    plot(id, bars, { barmode: "stack", showlegend: true, xaxis, yaxis }, { rows, onClick: (index) => goToTimeline(points[index]) });
  }
}

function goToTimeline(point) {
  const hasTimeline = point.index in data.timelines;
  const textContent = `This page has no timeline of cell ${point.cell}. To add it, run collbench report with --cell ${point.cell}.`;
  Object.assign(byId("no-timeline"), { hidden: hasTimeline, textContent });
  if (!hasTimeline) return;
  choose("cell", point.index);
  byId("timelines").scrollIntoView();
}

function stepsOf(timeline) {
  return timeline.steps.filter((step) => step[6].length > 0).map(([rank, channel, lane, [from, to], bytes, start, stays]) => {
    const isProxy = data.phases[stays[0][0]][0] === "proxy";
    const part = isProxy ? `proxy ${to === null ? `from ${from}` : `to ${to}`}` : `lane ${lane}`;
    return { rank, channel, lane, from, to, bytes, start, stays, isProxy, track: `rank ${rank}, channel ${channel}, ${part}` };
  });
}

const stayStart = (step, at) => step.stays.slice(0, at).reduce((sum, [, length]) => sum + length, step.start) / 1000;

function stayRows(step) {
  const { rank, channel, lane, from, to, bytes } = step;
  const times = (length, at) => ({ start_us: stayStart(step, at), length_us: length / 1000 });
  return step.stays.map(([phase, length], at) => ({ rank, channel, lane, from, to, bytes, phase: data.phases[phase].join(" "), ...times(length, at) }));
}

// One bar for each stay of a step in this phase.
function phaseBars(phase, steps, tracks) {
  const bars = { type: "bar", orientation: "h", name: phase.text, marker: phase.marker, hoverinfo: "text" };
  Object.assign(bars, { base: [], x: [], y: [], width: [], hovertext: [] });
  for (const step of steps) {
    const at = step.stays.findIndex(([index]) => index === phase.index);
    if (at < 0) continue;
    const start = stayStart(step, at);
    const length = step.stays[at][1] / 1000;
    const { position, slots } = tracks.get(step.track);
    const width = 0.8 / slots;
    const peers = [step.from !== null && ` from rank ${step.from}`, step.to !== null && ` to rank ${step.to}`].filter(Boolean);
    bars.base.push(start);
    bars.x.push(length);
    bars.y.push(position + ((step.lane % slots) + 0.5) * width - 0.4);
    bars.width.push(width);
    bars.hovertext.push(hover([`${figure(length)} µs ${phase.text}`, step.track, `At ${figure(start)} µs: ${step.bytes > 0 ? sizeText(step.bytes) : "a step"}${peers.join("")}`]));
  }
  return bars;
}

// Without the channel if only one is shown, and without the lane if each channel has one.
function trackLabels(names) {
  const has = (pattern) => new Set(names.map((name) => name.match(pattern)?.[0]).filter(Boolean)).size;
  const withoutLanes = names.map((name) => name.replace(/, lane \d+/, ""));
  const labels = new Set(withoutLanes).size === names.length ? withoutLanes : names;
  return has(/channel \d+/) > 1 ? labels : labels.map((name) => name.replace(/, channel \d+/, ""));
}

function drawTimeline(shown) {
  const cells = shown.filter((point) => data.timelines[point.index]);
  byId("timelines").hidden = cells.length === 0;
  if (cells.length === 0) return;
  const options = cells.map((point) => [point.index, withSource(point, `${sizeText(point.bytes)}, ${askedText(point)}`)]);
  const winners = fastestBySize(cells.filter((point) => point.source === cells[0].source));
  const middle = winners[Math.floor(winners.length / 2)];
  const point = points[offer("cell", options, (cells.find((each) => data.timelines[each.index].is_named) ?? middle).index)];
  const timeline = data.timelines[point.index];
  const kept = stepsOf(timeline);
  const channels = valuesOf(kept, "channel");
  const choices = [...(channels.length > 1 ? [["all", "all kept"]] : []), ...channels.map((each) => [each, each])];
  const channel = offer("channel", choices, valuesOf(kept, "track").length > MOST_TRACKS_AT_FIRST ? channels[0] : choices[0]?.[0]);
  const steps = kept.filter((step) => channel === "all" || String(step.channel) === channel);
  const names = valuesOf(steps, "track");
  const slots = (members) => (members[0].isProxy ? Math.min(PROXY_SLOTS, members.length) : 1);
  const members = groupBy(steps, (step) => step.track);
  const tracks = new Map(names.map((name, position) => [name, { position, slots: slots(members.get(name)) }]));

  byId("timeline").style.height = `${Math.min(1400, 100 + (names.length > 32 ? 15 : 22) * names.length)}px`;
  const bars = phaseStyles().map((phase) => phaseBars(phase, steps, tracks)).filter((each) => each.x.length > 0);
  // Only time is zoomed, so every track keeps its label.
  const yaxis = { range: [names.length - 0.5, -0.5], fixedrange: true, tickvals: [...names.keys()], ticktext: trackLabels(names), showgrid: false };
  const xaxis = { ticksuffix: " µs", rangemode: "tozero" };
  byId("timeline-title").textContent = `The steps of cell ${point.cell}`;
  plot("timeline", bars, { barmode: "overlay", showlegend: true, xaxis, yaxis }, { rows: () => steps.flatMap(stayRows) });
  const cut = timeline.steps.length < timeline.all_steps;
  byId("timeline-hint").textContent = [
    `Cell ${point.cell}, ${ranText(point) || askedText(point)}.`,
    timeline.is_recorded
      ? `In the job, this operation took ${figure(timeline.length_ns / 1000)} µs.`
      : `Traced and alone, this operation took ${figure(timeline.length_ns / 1000)} µs; untraced and back to back, it takes ${figure(point.alone ?? point.time)}.`,
    cut ? `The page keeps ${whole.format(timeline.steps.length)} of its ${whole.format(timeline.all_steps)} steps.` : "",
    bars.some((each) => each.name === PHASES["kernel unsplit"]) ? "NCCL reports only each channel's start and end." : "",
    "For any cell, use collbench report --cell N, or collbench export --perfetto.",
  ].join(" ");
}
