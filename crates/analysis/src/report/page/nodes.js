// The node-by-node matrix of a split run, and its slowest nodes.

const MOST_RANKED_NODES = 24;
// Beyond this, a square is too small to see, so the slow ones also get a mark.
const MOST_PLAIN_NODES = 64;
const MARKED_BELOW = 0.85;
// Shares of the median at which the matrix has its colours.
const SHARE_TICKS = [0.4, 0.7, 1];

const percentText = (share) => `${(100 * share).toFixed(0)}%`;

function squaresOf(matrix) {
  return matrix.squares.flatMap(([first, second, rail, ratio, busbw, fault]) => {
    const share = fault ? 0 : ratio;
    const lines = [
      first === second ? `${matrix.nodes[first]} alone` : `${matrix.nodes[first]} and ${matrix.nodes[second]}`,
      rail !== null && `Their slowest rail is ${rail}`,
      fault ? `Status: ${fault}` : ratio !== null && `${percentText(ratio)} of the median`,
      busbw !== null && `At best ${figure(busbw)} GB/s`,
    ];
    const square = { share, label: fault ?? percentText(share), text: hover(lines.filter(Boolean)) };
    const places = first === second ? [[first, second]] : [[first, second], [second, first]];
    return share === null ? [] : places.map(([x, y]) => ({ x, y, ...square }));
  });
}

function drawMatrix({ nodes }, squares) {
  const grid = (field, blank) => {
    const lines = nodes.map(() => nodes.map(() => blank));
    for (const square of squares) lines[square.y][square.x] = square[field];
    return lines;
  };
  const room = (byId("matrix").clientWidth - 160) / nodes.length;
  const colorscale = colour("health").split(" ").map((color, index, all) => [index / (all.length - 1), color]);
  const [zmin, zmax] = [SHARE_TICKS[0], SHARE_TICKS.at(-1)];
  const map = {
    type: "heatmap",
    z: grid("share", null),
    zmin,
    zmax,
    colorscale,
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: SHARE_TICKS, ticktext: SHARE_TICKS.map(percentText) },
    xgap: room > 8 ? 2 : 0,
    ygap: room > 8 ? 2 : 0,
    ...(room > 34 && { text: grid("label", ""), texttemplate: "%{text}", textfont: { color: colour("ink"), size: 11 } }),
    hovertext: grid("text", ""),
    hoverinfo: "text",
    hoverongaps: false,
  };
  const slow = nodes.length > MOST_PLAIN_NODES ? squares.filter((square) => square.share < MARKED_BELOW) : [];
  const [x, y, color, text] = ["x", "y", "share", "text"].map((field) => slow.map((square) => square[field]));
  const marker = { symbol: "square", size: 7, color, colorscale, cmin: zmin, cmax: zmax };
  const ticks = [...nodes.keys()].filter((index) => index % Math.ceil(nodes.length / 16) === 0);
  const axis = { tickvals: ticks, ticktext: ticks.map((index) => literal(nodes[index])), showgrid: false };
  const range = [-0.5, nodes.length - 0.5];
  const marks = slow.length > 0 ? [{ mode: "markers", x, y, text, marker, hoverinfo: "text" }] : [];
  plot("matrix", [map, ...marks], { xaxis: { ...axis, range, tickangle: -45 }, yaxis: { ...axis, range: [...range].reverse() } });
}

// A good node does well with its best partner, however bad the others are.
function drawRanking({ nodes, bad }, squares) {
  const pairs = groupBy(squares.filter((square) => square.x !== square.y), (square) => square.y);
  const best = [...pairs].map(([node, own]) => ({ node, ...own.reduce((a, b) => (b.share > a.share ? b : a)) }));
  const shown = best.sort((a, b) => a.share - b.share).slice(0, MOST_RANKED_NODES);
  const which = shown.length < best.length ? `The slowest ${shown.length} nodes, each` : "Each node,";
  byId("ranking-title").textContent = `${which} with its best partner`;
  const bars = {
    type: "bar",
    orientation: "h",
    x: shown.map((each) => each.share),
    y: [...shown.keys()],
    marker: { color: shown.map((each) => (bad[each.node] ? colour("bad") : palette()[0])) },
    text: shown.map((each) => each.label),
    textposition: "outside",
    cliponaxis: false,
    hovertext: shown.map((each) => each.text),
    hoverinfo: "text",
  };
  const yaxis = { tickvals: bars.y, ticktext: shown.map((each) => literal(nodes[each.node])), autorange: "reversed" };
  plot("ranking", [bars], { xaxis: { tickformat: ".0%", rangemode: "tozero" }, yaxis: { ...yaxis, showgrid: false } });
}

function drawNodes() {
  if (!byId("node-charts")) return;
  byId("node-charts").hidden = data.matrices.length === 0;
  if (data.matrices.length === 0) return;
  byId("matrix-of").onchange = drawNodes;
  const matrix = data.matrices[offer("matrix-of", data.matrices.map(({ name }, index) => [index, name]))];
  const height = Math.min(560, Math.max(260, 70 + 44 * matrix.nodes.length));
  for (const id of ["matrix", "ranking"]) byId(id).style.height = `${height}px`;
  const squares = squaresOf(matrix);
  drawMatrix(matrix, squares);
  drawRanking(matrix, squares);
}
