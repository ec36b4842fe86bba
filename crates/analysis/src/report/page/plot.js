// What all charts and controls share. Names from a run reach the page only as text.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const palette = () => colour("series").split(" ");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Fills a list with [value, text] pairs, keeps its choice if that is still there, and returns the choice.
function offer(id, options, preferred = options[0]?.[0]) {
  const list = byId(id);
  const chosen = options.some(([value]) => String(value) === list.value) ? list.value : preferred;
  list.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  list.value = chosen;
  list.parentElement.hidden = options.length < 2;
  return list.value;
}

// Plotly reads some HTML in labels.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const hover = ([first, ...rest]) => [`<b>${literal(first)}</b>`, ...rest.map(literal)].join("<br>");

function plot(id, traces, { xaxis, yaxis, ...layout }) {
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
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    width: byId(id).clientWidth,
    height: byId(id).clientHeight,
  };
  const buttons = [["toImage", "resetScale2d"]];
  Plotly.react(id, traces, { ...shared, ...layout }, { displaylogo: false, modeBarButtons: buttons });
}

// Every so many of the values, so that their labels fit under a chart.
function thinned(id, values) {
  const stride = Math.ceil(values.length / Math.max(2, Math.floor(byId(id).clientWidth / 64)));
  return values.filter((_, index) => index % stride === 0);
}

// Sizes on a logarithmic axis. Of those measured, it labels the powers of two if there are some.
function sizeAxis(id, sizes) {
  const powers = sizes.filter((size) => Number.isInteger(Math.log2(size)));
  const ticks = thinned(id, powers.length > 2 ? powers : sizes);
  return { type: "log", tickvals: ticks, ticktext: ticks.map(sizeText), tickangle: 0 };
}

// Sizes side by side, at the positions 0, 1, 2 and so on.
function columnAxis(id, sizes) {
  const ticks = thinned(id, [...sizes.keys()]);
  const range = [-0.5, sizes.length - 0.5];
  return { range, tickvals: ticks, ticktext: ticks.map((tick) => sizeText(sizes[tick])), tickangle: 0, showgrid: false };
}
