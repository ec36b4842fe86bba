// Taking things away from the page: a chart as a picture or as numbers, and lines for a shell.

function download(name, href) {
  element("a", { download: name, href }).click();
}

// All that the page says around a chart, since a picture stands alone.
function captionOf(id) {
  const section = byId(id).closest("section");
  const lists = [...section.querySelectorAll("label:not([hidden]) select")];
  const isFiltered = section.closest("#measurements") !== null;
  // The legend or a list says which sources are shown.
  const hidden = Object.entries(view.hidden).flatMap(([axis, values]) => (axis === "source" ? [] : [...values].map((value) => `${axis} ${value}`)));
  return [
    byId(id).parentElement.querySelector("h3").textContent,
    [document.querySelector("h1").textContent, isFiltered && byId("workload").textContent].filter(Boolean).join(": "),
    lists.map((list) => `${list.previousSibling.textContent}${list.selectedOptions[0].text}`).join(". "),
    isFiltered && hidden.length > 0 && `Without ${hidden.join(", ")}`,
  ].filter(Boolean);
}

async function savePicture(id) {
  const { data: traces, layout } = byId(id);
  const caption = captionOf(id);
  const wrap = (name) => name?.replace(/(.{40,}?) /g, "$1<br>");
  const wrapped = structuredClone(traces).map((trace) => ({ ...trace, name: wrap(trace.name) }));
  const legendLines = wrapped.flatMap((trace) => trace.name?.split("<br>") ?? []).length;
  const top = 24 + 19 * caption.length;
  const alone = {
    ...structuredClone(layout),
    title: { text: hover(caption), font: { size: 14, color: colour("ink") }, x: 0.01, y: 1, yanchor: "top", pad: { t: 22 } },
    margin: { ...layout.margin, t: top },
    showlegend: legendLines > 0,
    legend: { traceorder: "normal" },
  };
  const size = { width: 1100, height: top + Math.max(layout.height, 400, 60 + 20 * legendLines), scale: 2 };
  download(`${id}.png`, await Plotly.toImage({ data: wrapped, layout: alone }, { format: "png", ...size }));
}

// A spreadsheet would take some names for formulas.
function csvField(value) {
  const text = typeof value === "string" ? value.replace(/^[=+\-@\t\r]/, "'$&") : String(value ?? "");
  return /[",\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function saveNumbers(id, rows) {
  const lines = [Object.keys(rows[0] ?? {}), ...rows.map(Object.values)].map((fields) => `${fields.map(csvField).join(",")}\n`);
  download(`${id}.csv`, URL.createObjectURL(new Blob(lines, { type: "text/csv" })));
}

// The columns that say which cell a number is of, named as in `results.csv`.
function cellColumns(point) {
  const { cell, bytes, algorithm, protocol, channels, threads } = point;
  const [time, low, high] = point.alone === null ? ["time_us", "time_low_us", "time_high_us"] : ["both_us", "both_low_us", "both_high_us"];
  const times = { [time]: point.time, [low]: point.low, [high]: point.high };
  return { source: data.sources[point.source], cell, bytes, algorithm, protocol, channels, threads, ...times, busbw_gb_s: point.busbw };
}

// A page that is served without TLS has no clipboard, so the lines are also selected.
async function copyLines({ target: button }) {
  const lines = button.previousElementSibling;
  getSelection().selectAllChildren(lines);
  const isCopied = await navigator.clipboard?.writeText(lines.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
}
