// The measurements, and their values in words.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

// In order of workload, source, size and time. Beside a product, `time` is for both, and `alone` and `busbw` for the call.
const points = data.points.map(([[workload, source, setting, used, cell, bytes], times], index) => {
  const [time, low, high, busbw, samples, repeats, alone] = times;
  const [algorithm, protocol, channels, threads] = data.settings[setting];
  const isDefault = data.settings[setting].every((value) => value === "auto");
  const asked = { setting, algorithm, protocol, channels, threads, isDefault };
  return { index, workload, source, used, cell, bytes, time, low, high, busbw, samples, repeats, alone, ...asked };
});

const FILTERS = { source: "Show", algorithm: "Algorithm", protocol: "Protocol", channels: "Channels", threads: "Threads" };

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

const collator = new Intl.Collator("en", { numeric: true });
const inOrder = (a, b) => (b === "auto") - (a === "auto") || collator.compare(a, b);
const valuesOf = (items, axis) => [...new Set(items.map((item) => item[axis]))].sort(inOrder);

// The points of each size, rising, with the fastest first.
function bySize(items) {
  const sizes = [...groupBy(items, (point) => point.bytes).values()];
  return sizes.map((candidates) => candidates.sort((a, b) => a.time - b.time)).sort((a, b) => a[0].bytes - b[0].bytes);
}

const fastestBySize = (items) => bySize(items).map((candidates) => candidates[0]);

const threeDigits = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const figure = (value) => (value >= 100 ? whole : threeDigits).format(value);
const counted = (number, noun) => `${number} ${noun}${String(number) === "1" ? "" : "s"}`;

// Exact, so that no two sizes read alike.
function sizeText(bytes) {
  const units = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];
  const [unit, name] = units.find(([unit]) => unit === 1 || (bytes >= unit && bytes % (unit / 4) === 0));
  return `${bytes / unit} ${name}`;
}

const pairText = (point) => (point.protocol === "auto" ? point.algorithm : `${point.algorithm} ${point.protocol}`);

function askedText(point) {
  if (point.isDefault) return "defaults";
  const threads = point.threads === "auto" ? "" : `, ${point.threads} threads`;
  return `${pairText(point)}, ${counted(point.channels, "channel")}${threads}`;
}

// Empty if the engine did not say.
function ranText(point) {
  const [algorithm, protocol, channels] = data.used[point.used];
  return [[algorithm, protocol].filter(Boolean).join(" "), channels && counted(channels, "channel")].filter(Boolean).join(", ");
}

const withSource = (point, text) => (data.sources.length > 1 ? `${data.sources[point.source]}: ${text}` : text);

const intervalText = (point) => (point.low === null ? "" : `${figure(point.low)} to ${figure(point.high)}`);

// The lines of a point's hover box.
function describe(point) {
  const ran = ranText(point);
  return [
    `${sizeText(point.bytes)}: ${askedText(point)}`,
    data.sources.length > 1 && data.sources[point.source],
    point.alone !== null && `${figure(point.time)} µs for both. The call alone:`,
    `${figure(point.alone ?? point.time)} µs, ${figure(point.busbw)} GB/s`,
    point.low === null ? "No interval" : `95% interval${point.alone === null ? "" : " for both"} ${intervalText(point)} µs, ${counted(point.samples, "sample")}`,
    point.repeats > 1 && `The median of ${point.repeats} repeats`,
    ran && ran !== askedText(point) && `Ran as ${ran}`,
    `Cell ${point.cell}`,
  ].filter(Boolean);
}
