// Opens a report in Chromium with no network, works it as a reader would, and prints what it showed as JSON.
// Usage: node report_check.js PAGE [FOLDER FOR SCREENSHOTS]
const { execFileSync } = require("node:child_process");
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
  return page.locator("#latency .hovertext").textContent();
}

async function look(page, scheme, screenshots) {
  await page.emulateMedia({ colorScheme: scheme });
  await page.waitForSelector(`html[data-theme=${scheme}]`);
  if (screenshots) await page.screenshot({ path: `${screenshots}/${scheme}.png`, fullPage: true });
  return page.$eval("#latency .main-svg", (svg) => svg.style.background);
}

async function check(browser, file, screenshots) {
  const page = await (await browser.newContext({ offline: true, viewport: { width: 1320, height: 900 } })).newPage();
  const address = pathToFileURL(file).href;
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("request", (request) => request.url() !== address && faults.push(`fetched ${request.url()}`));
  page.setDefaultTimeout(120_000);
  await page.goto(address);
  await Promise.race([page.waitForSelector("html.is-drawn"), page.waitForEvent("pageerror").then((error) => Promise.reject(error))]);

  const seen = { drawn_after_ms: await page.evaluate(() => performance.now()), faults, first: await view(page) };
  seen.backgrounds = [await look(page, "dark", screenshots), await look(page, "light", screenshots)];
  seen.hover = await hoverText(page);
  seen.text = await page.locator("body").innerText();
  seen.planted_elements = await page.locator("#planted").count();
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

async function main([file, screenshots]) {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
  try {
    console.log(JSON.stringify(await check(browser, file, screenshots)));
  } finally {
    await browser.close();
  }
}

main(process.argv.slice(2));
