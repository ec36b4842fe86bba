// Opens a report in Chromium with no network, works it as a reader would, and prints what it showed as JSON.
// Usage: node report_check.js TASK PAGE [FOLDER FOR SCREENSHOTS]
const { execFileSync } = require("node:child_process");
const { readFileSync } = require("node:fs");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

// By chart: the name and values of each trace that has been drawn.
const charts = (page) =>
  page.$$eval(".chart", (all) => {
    const drawn = all.filter((chart) => chart.offsetParent && chart.querySelector(".trace, .hm"));
    return Object.fromEntries(drawn.map((chart) => [chart.id, chart.data.map(({ name, x, y, z }) => ({ name, x, y, z }))]));
  });

async function view(page) {
  return {
    charts: await charts(page),
    legend: await page.locator("#legend span").allTextContents(),
    best: await page.$$eval("#best tbody tr", (rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))),
  };
}

async function hoverText(page) {
  const marker = page.locator("#latency .point").last();
  await marker.evaluate((point) => point.scrollIntoView({ block: "center" }));
  const { x, y, width, height } = await marker.boundingBox();
  await page.mouse.move(x + width / 2, y + height / 2, { steps: 3 });
  return page.locator("#readout").innerText();
}

async function look(page, scheme, screenshots) {
  await page.emulateMedia({ colorScheme: scheme });
  await page.waitForSelector(`html[data-theme=${scheme}]`);
  if (screenshots) await page.screenshot({ path: `${screenshots}/${scheme}.png`, fullPage: true });
  return page.$eval("#latency .main-svg", (svg) => svg.style.background);
}

async function overview(page, screenshots) {
  const seen = { drawn_after_ms: await page.evaluate(() => performance.now()), first: await view(page) };
  seen.backgrounds = [await look(page, "dark", screenshots), await look(page, "light", screenshots)];
  seen.hover = await hoverText(page);
  seen.text = await page.locator("body").innerText();
  const chip = page.locator("#filter-protocol button").last();
  if (await chip.count()) {
    await chip.click({ modifiers: ["Shift"] });
    seen.last_protocol = await view(page);
    await chip.click({ modifiers: ["Shift"] });
  }
  await page.selectOption("#lines", "setting");
  await page.locator("#filters select").first().selectOption({ index: (await page.locator("#filters select").first().locator("option").count()) - 1 });
  seen.last_collective_by_setting = await view(page);
  return seen;
}

const ranges = (page, id) => page.$eval(`#${id}`, ({ layout }) => [layout.xaxis.range, layout.yaxis.range]);
const tool = (page, id, name) => page.locator(`div:has(> #${id}) > .tools`).getByText(name);

// The page's place of a point in a chart, whose corners are (0, 0) and (1, 1).
async function placeIn(page, id, [across, down]) {
  const area = page.locator(`#${id} .nsewdrag`);
  await area.evaluate((each) => each.scrollIntoView({ block: "center" }));
  const { x, y, width, height } = await area.boundingBox();
  return [x + across * width, y + down * height];
}

async function zoom(page, id, from, to) {
  const [start, end] = [await placeIn(page, id, from), await placeIn(page, id, to)];
  await page.mouse.move(...start);
  await page.mouse.down();
  await page.mouse.move(...end, { steps: 4 });
  await page.mouse.up();
  await tool(page, id, "Reset zoom").waitFor();
}

async function saved(page, id, name, screenshots) {
  // Chromium drops downloads beyond ten in a second.
  await page.waitForTimeout(200);
  const [download] = await Promise.all([page.waitForEvent("download"), tool(page, id, name).click()]);
  if (screenshots) await download.saveAs(`${screenshots}/${download.suggestedFilename()}`);
  return readFileSync(await download.path());
}

async function hide(page) {
  await page.locator("#filter-channels button").last().click();
  const seen = { ...(await view(page)), text: await page.locator("#choices").innerText() };
  return { ...seen, map: String(await saved(page, "map", "CSV")) };
}

async function link(page) {
  const whole = async () => ({ ...(await view(page)), workload: await page.textContent("#workload"), ranges: await ranges(page, "latency") });
  await page.locator("#filters select").first().selectOption({ index: 1 });
  await page.locator("#filter-protocol button").last().click();
  await page.selectOption("#lines", "setting");
  const unzoomed = await whole();
  await zoom(page, "latency", [0.4, 0.1], [0.9, 0.7]);
  const set = await whole();
  await page.reload();
  await page.waitForSelector("html.is-drawn");
  const reloaded = await whole();
  await page.mouse.dblclick(...(await placeIn(page, "latency", [0.5, 0.5])));
  await tool(page, "latency", "Reset zoom").waitFor({ state: "detached" });
  const reset = await whole();
  await page.evaluate(() => (location.hash = "workload=99&show-lines=nothing&zoom-latency-x=a_b&hide-colour=1"));
  await page.waitForFunction(() => document.getElementById("lines").value !== "setting");
  return { unzoomed, set, reloaded, reset, damaged: await whole() };
}

// What each chart's buttons save. A picture is also drawn as SVG, whose text can be read.
async function save(page, screenshots) {
  await page.evaluate(() => {
    const toImage = Plotly.toImage;
    Plotly.toImage = async (figure, options) => {
      const source = await toImage(figure, { ...options, format: "svg", imageDataOnly: true });
      const texts = new DOMParser().parseFromString(source, "image/svg+xml").querySelectorAll(".gtitle, .legendtext");
      window.pictureText = [...texts].map((text) => text.textContent);
      return toImage(figure, options);
    };
  });
  const seen = {};
  for (const id of Object.keys(await charts(page))) {
    const format = (await saved(page, id, "PNG", screenshots)).toString("latin1", 1, 4);
    seen[id] = { format, text: await page.evaluate(() => window.pictureText), csv: String(await saved(page, id, "CSV")) };
  }
  await page.context().grantPermissions(["clipboard-read", "clipboard-write"]);
  await page.locator("#details .shell button").click();
  await page.getByText("Copied").waitFor();
  return { charts: seen, copied: await page.evaluate(() => navigator.clipboard.readText()) };
}

async function timeline(page) {
  const labels = () => page.locator("#timeline .ytick").allTextContents();
  const seen = { first_cell: await page.textContent("#timeline-title"), labels: await labels() };
  await zoom(page, "timeline", [0.3, 0.4], [0.6, 0.6]);
  seen.zoomed_labels = await labels();
  // In one step, since Plotly is slow to forget a bar that the pointer has crossed.
  await page.mouse.move(...(await placeIn(page, "kernel", [0.25, 0.5])));
  seen.bar = await page.locator("#kernel .hovertext").textContent();
  await page.mouse.down();
  await page.mouse.up();
  await tool(page, "timeline", "Reset zoom").waitFor({ state: "detached" });
  return { ...seen, cell: await page.textContent("#timeline-title") };
}

// What reaches beyond the page's side, or must be scrolled sideways.
function cutOff() {
  const isCut = (each) => each.getBoundingClientRect().right > document.body.getBoundingClientRect().right + 1;
  const parts = [...document.querySelectorAll("table, td, dd, pre, p, li, select, .main-svg")].filter((each) => each.checkVisibility());
  const { scrollWidth, clientWidth } = document.documentElement;
  return [...parts.filter(isCut).map((each) => each.outerHTML.slice(0, 80)), ...(scrollWidth > clientWidth ? ["the page"] : [])];
}

async function fit(page, screenshots) {
  await page.emulateMedia({ colorScheme: "dark" });
  await page.waitForSelector("html[data-theme=dark]");
  await page.evaluate(`addEventListener("beforeprint", () => (window.printed = { cut: (${cutOff})(), width: byId("latency").layout.width, theme: document.documentElement.dataset.theme }))`);
  await page.emulateMedia({ media: "print" });
  await page.pdf({ format: "A4", path: screenshots && `${screenshots}/page.pdf` });
  await page.emulateMedia({ media: "screen" });
  const seen = { printed: await page.evaluate(() => window.printed), theme: await page.getAttribute("html", "data-theme") };
  for (const width of [700, 380]) {
    await page.setViewportSize({ width, height: 800 });
    await page.waitForFunction(() => byId("latency").layout.width === byId("latency").clientWidth);
    seen[`cut_at_${width}`] = await page.evaluate(cutOff);
    if (screenshots) await page.screenshot({ path: `${screenshots}/${width}.png`, fullPage: true });
  }
  return seen;
}

async function screened(page) {
  const chips = () => page.locator("#filter-source button:visible").allTextContents();
  const seen = { folded: await chips(), legend: (await view(page)).legend, choices: await page.locator("#choices").innerText() };
  await page.getByText("Not advised").click();
  await page.locator("#filter-source details button").click();
  await page.reload();
  await page.waitForSelector("html.is-drawn");
  return { ...seen, opened: await chips(), full_legend: (await view(page)).legend };
}

const TASKS = { screened, overview, hide, link, save, timeline, fit };

async function check(browser, task, file, screenshots) {
  const page = await (await browser.newContext({ offline: true, viewport: { width: 1320, height: 900 } })).newPage();
  const address = pathToFileURL(file).href;
  const faults = [];
  const isOwn = (url) => url.split("#")[0] === address || url.startsWith("blob:");
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("request", (request) => isOwn(request.url()) || faults.push(`fetched ${request.url()}`));
  page.setDefaultTimeout(120_000);
  await page.goto(address);
  await Promise.race([page.waitForSelector("html.is-drawn"), page.waitForEvent("pageerror").then((error) => Promise.reject(error))]);
  const seen = await TASKS[task](page, screenshots);
  return { ...seen, faults, planted_elements: await page.locator("#planted").count() };
}

async function main([task, file, screenshots]) {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  try {
    console.log(JSON.stringify(await check(browser, task, file, screenshots)));
  } finally {
    await browser.close();
  }
}

main(process.argv.slice(2));
