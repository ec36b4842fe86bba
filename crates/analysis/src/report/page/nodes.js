// The node-by-node matrix of a split run, and its slowest nodes.

const MOST_RANKED_NODES = 24;
// Beyond this, a square is too small to see, so the slow ones also get a mark.
const MOST_PLAIN_NODES = 64;
// Slow pairs are coloured between these shares of the median. All others have the colour of 1.
const SLOW_SHARES = [0.4, 0.9];

const percentText = (share) => `${(100 * share).toFixed(0)}%`;

function squaresOf(matrix) {
  return matrix.squares.flatMap(([first, second, rail, ratio, busbw, fault, isSlow]) => {
    const share = fault ? 0 : ratio;
    const lines = [
      first === second ? `${matrix.nodes[first]} alone` : `${matrix.nodes[first]} and ${matrix.nodes[second]}`,
      rail !== null && `Their slowest rail is ${rail}`,
      fault ? `Status: ${fault}` : ratio !== null && `${percentText(ratio)} of the median`,
      busbw !== null && `At best ${figure(busbw)} GB/s`,
    ];
    const level = isSlow || fault ? Math.min(share, SLOW_SHARES[1]) : 1;
    const square = { share, level, fault, label: fault ?? percentText(share), text: hover(lines.filter(Boolean)) };
    const places = first === second ? [[first, second]] : [[first, second], [second, first]];
    return share === null ? [] : places.map(([x, y]) => ({ x, y, ...square }));
  });
}

function pairRows({ nodes, squares }) {
  return squares.map(([first, second, rail, share, busbw, fault, slow]) => (
    { first: nodes[first], second: nodes[second], rail, share_of_median: share, busbw_gb_s: busbw, fault, slow }
  ));
}

function drawMatrix(matrix, squares) {
  const { nodes } = matrix;
  const grid = (field, blank) => {
    const lines = nodes.map(() => nodes.map(() => blank));
    for (const square of squares) lines[square.y][square.x] = square[field];
    return lines;
  };
  const room = (byId("matrix").clientWidth - 160) / nodes.length;
  const [zmin, zmax] = [SLOW_SHARES[0], 1];
  const [worst, mildest, normal] = colour("health").split(" ");
  const edge = (SLOW_SHARES[1] + 0.01 - zmin) / (zmax - zmin);
  const colorscale = [[0, worst], [edge, mildest], [edge, normal], [1, normal]];
  const map = {
    type: "heatmap",
    z: grid("level", null),
    zmin,
    zmax,
    colorscale,
    colorbar: { thickness: 10, outlinewidth: 0, tickvals: [zmin, 0.6, 0.8, 0.96], ticktext: ["40%", "60%", "80%", "not slow"] },
    xgap: room > 8 ? 2 : 0,
    ygap: room > 8 ? 2 : 0,
    ...(room > 34 && { text: grid("label", ""), texttemplate: "%{text}", textfont: { color: colour("ink"), size: 11 } }),
    hovertext: grid("text", ""),
    hoverinfo: "text",
    hoverongaps: false,
  };
  const slow = nodes.length > MOST_PLAIN_NODES ? squares.filter((square) => square.level < 1) : [];
  const [x, y, color, text] = ["x", "y", "level", "text"].map((field) => slow.map((square) => square[field]));
  const marker = { symbol: "square", size: 7, color, colorscale, cmin: zmin, cmax: zmax };
  const axis = (name) => {
    const inView = [...nodes.keys()].filter((index) => isInZoom(`matrix-${name}`, index));
    const ticks = thinned("matrix", inView, 24);
    return { tickvals: ticks, ticktext: ticks.map((index) => literal(nodes[index])), showgrid: false };
  };
  const range = [-0.5, nodes.length - 0.5];
  const marks = slow.length > 0 ? [{ mode: "markers", x, y, text, marker, hoverinfo: "text" }] : [];
  // Where there is room, a square's label says what went wrong.
  const faulty = room > 34 ? [] : squares.filter((square) => square.fault);
  const [crossX, crossY] = ["x", "y"].map((field) => faulty.map((square) => square[field]));
  const crosses = { mode: "text", x: crossX, y: crossY, text: "×", textfont: { color: colour("ink") }, hoverinfo: "skip" };
  const layout = { xaxis: { ...axis("x"), range, tickangle: -60 }, yaxis: { ...axis("y"), range: [...range].reverse() } };
  plot("matrix", [map, ...marks, crosses], layout, { rows: () => pairRows(matrix) });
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
  const rows = () => shown.map((each) => ({ node: nodes[each.node], partner: nodes[each.x], share_of_median: each.share }));
  const layout = { xaxis: { tickformat: ".0%", rangemode: "tozero" }, yaxis: { ...yaxis, showgrid: false }, margin: { l: 10, r: 40, t: 8, b: 10 } };
  plot("ranking", [bars], layout, { rows });
}

function drawNodes() {
  if (!byId("node-charts")) return;
  byId("node-charts").hidden = data.matrices.length === 0;
  if (data.matrices.length === 0) return;
  const matrix = data.matrices[offer("matrix-of", data.matrices.map(({ name }, index) => [index, name]))];
  const height = Math.min(560, Math.max(260, 70 + 44 * matrix.nodes.length));
  for (const id of ["matrix", "ranking"]) byId(id).style.height = `${height}px`;
  const squares = squaresOf(matrix);
  drawMatrix(matrix, squares);
  drawRanking(matrix, squares);
}
