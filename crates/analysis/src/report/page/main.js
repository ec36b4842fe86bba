// The filters, and the page's start.

function draw() {
  drawNodes();
  drawLimits();
  byId("measurements").hidden = points.length === 0;
  if (points.length > 0) drawMeasurements();
  labelFields();
}

// A narrow window has no room for columns, so each field shows its heading.
function labelFields() {
  for (const field of document.querySelectorAll("td:not([data-heading])")) {
    field.dataset.heading = field.closest("table").tHead.rows[0].cells[field.cellIndex].textContent;
  }
}

function drawMeasurements() {
  const all = inWorkload();
  const isUsual = ([name, value]) => value === "" || value === "groups of 1" || (name === "group" && value === "group 0");
  byId("workload").textContent = data.workloads[view.workload].filter((axis) => !isUsual(axis)).map(([, value]) => value).join(", ");
  drawCurves(all);
  const sources = valuesOf(all.filter(isShown), "source");
  const usual = sources.find((each) => each === data.advised_source);
  const source = offer("source", sources.map((each) => [each, data.sources[each]]), usual);
  drawChoices(all.filter((point) => String(point.source) === source));
  drawBreakdown(all.filter(isShown));
  drawTimeline(all.filter(isShown));
}

// Choosing a value goes to the workload that has it and is most like the present one.
function workloadLists() {
  const present = data.workloads[view.workload];
  const likeness = (workload) => workload.filter(([, value], axis) => value === present[axis][1]).length;
  return present.flatMap(([name, value], axis) => {
    const values = [...new Set(data.workloads.map((workload) => workload[axis][1]))].filter(Boolean);
    if (value === "" || name === "group" || (values.length < 2 && name !== "collective")) return [];
    const list = element("select", { name, ariaLabel: name }, ...values.map((each) => element("option", {}, each)));
    list.value = value;
    list.onchange = () => {
      const candidates = data.workloads.filter((workload) => workload[axis][1] === list.value);
      view.workload = data.workloads.indexOf(candidates.sort((a, b) => likeness(b) - likeness(a))[0]);
      unzoom(byId("measurements").querySelectorAll(".chart"));
      showFilters();
      update();
      byId("filters").elements[name]?.focus();
    };
    return [list];
  });
}

// A click hides or shows a value. With Shift it shows that one alone, or all again.
function chips(axis, values) {
  const hidden = view.hidden[axis];
  const mark = () => buttons.forEach((button, index) => button.setAttribute("aria-pressed", !hidden.has(values[index])));
  const buttons = values.map((value) => {
    const onclick = (event) => {
      const others = values.filter((other) => other !== value);
      const isAlone = !hidden.has(value) && others.every((other) => hidden.has(other));
      if (event.shiftKey) {
        hidden.clear();
        if (!isAlone) others.forEach((other) => hidden.add(other));
      } else if (!hidden.delete(value)) {
        hidden.add(value);
      }
      mark();
      update();
    };
    const text = axis === "source" ? data.sources[value] : value;
    return element("button", { type: "button", title: `${text}\nShift-click to show only this`, onclick }, text);
  });
  mark();
  // A search screens dozens of variables, which would crowd out the other filters.
  const screened = buttons.filter((_, index) => axis === "source" && data.screened_sources.includes(Number(values[index])));
  const open = screened.some((button) => button.ariaPressed === "true");
  const fold = element("details", { open }, element("summary", {}, `Not advised (${screened.length})`), element("div", {}, ...screened));
  const others = buttons.filter((button) => !screened.includes(button));
  return element("div", { id: `filter-${axis}` }, element("span", {}, FILTERS[axis]), ...others, ...(screened.length > 0 ? [fold] : []));
}

function showFilters() {
  if (points.length === 0) return;
  const all = inWorkload();
  const groups = Object.keys(FILTERS).map((axis) => [axis, valuesOf(all, axis).map(String)]);
  const needed = groups.filter(([axis, values]) => values.length > 1 || view.hidden[axis].has(values[0]));
  byId("filters").replaceChildren(element("div", {}, ...workloadLists()), ...needed.map((group) => chips(...group)));
}

async function loadPlotly() {
  const packed = Uint8Array.from(atob(byId("plotly").textContent), (character) => character.charCodeAt(0));
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", { textContent: await new Response(unpacked).text() }));
}

async function start() {
  const root = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  root.dataset.theme = prefersDark.matches ? "dark" : "light";
  Object.assign(byId("no-charts"), { className: "hint", textContent: "Drawing the charts…" });
  await loadPlotly();
  const setDark = (isDark) => {
    root.dataset.theme = isDark ? "dark" : "light";
    draw();
  };
  prefersDark.onchange = () => setDark(prefersDark.matches);
  byId("theme").onclick = () => setDark(root.dataset.theme !== "dark");
  for (const copy of document.querySelectorAll(".shell button")) copy.onclick = copyLines;
  const showView = () => {
    readView();
    showFilters();
    draw();
  };
  // A link to a section leaves the view as it is.
  onhashchange = () => (byId(location.hash.slice(1)) ? writeView() : showView());
  // Charts are drawn at a fixed size and in fixed colours, so paper needs its own.
  let wasDark;
  onbeforeprint = () => {
    wasDark = root.dataset.theme === "dark";
    root.classList.add("is-printing");
    for (const fold of document.querySelectorAll("section details")) fold.open = true;
    setDark(false);
  };
  onafterprint = () => {
    root.classList.remove("is-printing");
    setDark(wasDark);
  };
  let resizing;
  onresize = () => {
    clearTimeout(resizing);
    resizing = setTimeout(draw, 150);
  };
  root.classList.add("has-scripts");
  showView();
  root.classList.add("is-drawn");
}

start().catch((error) => {
  document.documentElement.classList.remove("has-scripts");
  Object.assign(byId("no-charts"), { className: "alarm", textContent: `This browser could not draw the charts: ${error}` });
  throw error;
});
