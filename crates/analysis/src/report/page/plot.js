// What all charts and controls share. Names from a run reach the page only as text.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const palette = () => colour("series").split(" ");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Fills a list with [value, text] pairs, keeps the reader's choice if that is there, and returns the choice.
function offer(id, options, preferred = options[0]?.[0]) {
  const list = byId(id);
  const chosen = options.some(([value]) => String(value) === view.chosen.get(id)) ? view.chosen.get(id) : preferred;
  list.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  list.value = chosen;
  list.onchange = () => choose(id, list.value);
  list.parentElement.hidden = options.length < 2;
  return list.value;
}

// Plotly reads some HTML in labels.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const hover = ([first, ...rest]) => [`<b>${literal(first)}</b>`, ...rest.map(literal)].join("<br>");

const button = (text, onclick) => element("button", { type: "button", onclick }, text);

// `rows` gives the chart's numbers, as objects with the same keys. The others are given a point's `customdata`.
function plot(id, traces, { xaxis, yaxis, ...layout }, { rows, onClick, onHover }) {
  const chart = byId(id);
  const zoomed = (name) => view.zoom.has(`${id}-${name}`) && { range: [...view.zoom.get(`${id}-${name}`)], autorange: false };
  const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true, ticks: "", ticklabelstandoff: 4 };
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("soft") };
  const shared = {
    font,
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 10, r: 10, t: 8, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: colour("card"), bordercolor: colour("soft"), font: { ...font, color: colour("ink") } },
    xaxis: { ...axis, ...xaxis, ...zoomed("x") },
    yaxis: { ...axis, ...yaxis, ...zoomed("y") },
    width: chart.clientWidth,
    height: chart.clientHeight,
  };
  Plotly.react(id, traces, { ...shared, ...layout }, { displayModeBar: false, doubleClick: false, showTips: false });

  const reset = () => {
    unzoom([chart]);
    update();
  };
  // Plotly is still at work on the chart when it tells of a zoom.
  const listeners = {
    plotly_relayout: (change) => keepZoom(id, change) && setTimeout(update),
    plotly_doubleclick: () => setTimeout(reset),
    plotly_click: ({ points: [{ customdata }] }) => onClick?.(customdata),
    plotly_hover: ({ points: [{ customdata }], event }) => onHover?.(customdata, event),
    plotly_unhover: () => (byId("readout").hidden = true),
  };
  for (const [event, listener] of Object.entries(listeners)) {
    chart.removeAllListeners(event);
    chart.on(event, listener);
  }
  const tools = [button("PNG", () => savePicture(id)), button("CSV", () => saveNumbers(id, rows()))];
  if (zoomed("x") || zoomed("y")) tools.unshift(button("Reset zoom", reset));
  chart.parentElement.querySelector(".tools")?.remove();
  chart.parentElement.prepend(element("div", { className: "tools" }, ...tools));
}

// Returns whether the change was a zoom.
function keepZoom(id, change) {
  const moved = ["x", "y"].filter((name) => [0, 1].some((end) => `${name}axis.range[${end}]` in change));
  for (const name of moved) view.zoom.set(`${id}-${name}`, byId(id).layout[`${name}axis`].range.map((end) => Number(end.toPrecision(8))));
  return moved.length > 0;
}

// Every so many of the values, so that their labels fit under a chart.
function thinned(id, values, labelWidth = 64) {
  const stride = Math.ceil(values.length / Math.max(2, Math.floor(byId(id).clientWidth / labelWidth)));
  return values.filter((_, index) => index % stride === 0);
}

// Sizes on a logarithmic axis. Of those measured, it labels the powers of two if there are some.
function sizeAxis(id, measured) {
  const sizes = measured.filter((size) => isInZoom(`${id}-x`, Math.log10(size)));
  const powers = sizes.filter((size) => Number.isInteger(Math.log2(size)));
  const ticks = thinned(id, powers.length > 2 ? powers : sizes);
  return { type: "log", tickvals: ticks, ticktext: ticks.map(sizeText), tickangle: 0 };
}

// Sizes side by side, at the positions 0, 1, 2 and so on.
function columnAxis(id, sizes) {
  const ticks = thinned(id, [...sizes.keys()].filter((position) => isInZoom(`${id}-x`, position)));
  const range = [-0.5, sizes.length - 0.5];
  return { range, tickvals: ticks, ticktext: ticks.map((tick) => sizeText(sizes[tick])), tickangle: 0, showgrid: false };
}
