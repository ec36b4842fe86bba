// Checks dashboards without a Grafana server: their shape against Grafana's types, their queries against a
// Prometheus, and their transformations with Grafana's code. Prints what each panel would show, as JSON.
// Usage: node grafana_check.js PROMETHEUS_URL [VARIABLE=VALUE]... DASHBOARD...
const assert = require("node:assert/strict");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");
const grafana = require("@grafana/data");
const { firstValueFrom } = require("rxjs");
const typescript = require("typescript");

const [prometheus, ...rest] = process.argv.slice(2);
const files = rest.filter((each) => each.endsWith(".json"));
const given = Object.fromEntries(rest.filter((each) => !files.includes(each)).map((each) => each.split("=")));

globalThis.window = globalThis;
globalThis.navigator ??= { language: "en-US", languages: ["en-US"] };
const transformers = new Map(Object.values(grafana.standardTransformers).map((each) => [each.id, each]));
grafana.standardTransformersRegistry.setInit(() =>
  [...transformers].map(([id, each]) => ({ id, name: id, transformation: () => Promise.resolve(each) })),
);

function checkShape(dashboards) {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "collbench-"));
  const source = path.join(folder, "dashboards.ts");
  const schema = path.dirname(require.resolve("@grafana/schema/package.json"));
  // JSON spells an enum's member as a plain string.
  const lines = [
    `import type { Dashboard } from ${JSON.stringify(schema)};`,
    "type Plain<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;",
    `export const all: Plain<Dashboard>[] = ${JSON.stringify(dashboards, null, 1)};`,
  ];
  fs.writeFileSync(source, lines.join("\n"));
  const options = { strict: true, noEmit: true, skipLibCheck: true, types: [], lib: ["lib.es2022.d.ts"] };
  const faults = typescript.getPreEmitDiagnostics(typescript.createProgram([source], options));
  fs.rmSync(folder, { recursive: true });
  assert.deepEqual(faults.map((fault) => typescript.flattenDiagnosticMessageText(fault.messageText, "\n")), []);
}

async function ask(endpoint, parameters) {
  const reply = await (await fetch(`${prometheus}/api/v1/${endpoint}?${new URLSearchParams(parameters)}`)).json();
  assert.equal(reply.status, "success", JSON.stringify({ reply, parameters }));
  return reply.data;
}

// As in Grafana, `$1` is left for Prometheus.
function substitute(text, values) {
  return text.replace(/\$([A-Za-z_]\w*)/g, (_, name) => values[name] ?? assert.fail(`no variable ${name} in ${text}`));
}

// Unless it is given, the first choice of each variable, but the last for `baseline`, so that it is another run.
async function choose(variables) {
  const values = { __range: "1h" };
  for (const { type, name, query, allValue } of variables) {
    if (type === "textbox") values[name] = given[name] ?? query;
    if (type !== "query") continue;
    const [, match, label] = substitute(query, values).match(/^label_values\((.*), (\w+)\)$/);
    const choices = await ask(`label/${label}/values`, { "match[]": match });
    const isOptional = name === "env" || (name === "nccl_version" && values.engine !== "nccl");
    assert.ok(choices.length > 0 || isOptional, `the variable ${name} has no choices`);
    assert.ok(!(name in given) || choices.includes(given[name]), `the variable ${name} lacks ${given[name]}`);
    values[name] = given[name] ?? allValue ?? choices.at(name === "baseline" ? -1 : 0);
  }
  return values;
}

// The frame that Grafana's Prometheus source makes of an instant query in table format.
async function fetchFrame(query) {
  const { result } = await ask("query", { query });
  assert.ok(result.length > 0, `no data for ${query}`);
  const labels = [...new Set(result.flatMap(({ metric }) => Object.keys(metric)))].sort();
  const numbers = result.map(({ value }) => Number(value[1]));
  assert.ok(numbers.some(Number.isFinite), `no number from ${query}`);
  const fields = [
    { name: "Time", type: "time", values: result.map(({ value }) => value[0] * 1000) },
    ...labels.map((name) => ({ name, type: "string", values: result.map(({ metric }) => metric[name] ?? "") })),
    { name: "Value", type: "number", values: numbers },
  ];
  return grafana.toDataFrame({ refId: "A", fields });
}

// Grafana ignores a field name that it does not find.
function requireFields(frame, names) {
  const present = frame.fields.map((field) => field.name);
  for (const name of names.flat().filter(Boolean)) assert.ok(present.includes(name), `no ${name} in ${present}`);
}

async function checkPanel(panel, values) {
  assert.ok(panel.description && panel.fieldConfig.defaults.unit, "no description or no unit");
  assert.equal(panel.targets.length, 1);
  let frame = await fetchFrame(substitute(panel.targets[0].expr, values));
  for (const step of panel.transformations) {
    const { conversions = [], sort = [], include, rowField, columnField, valueField } = step.options;
    const converted = conversions.map((each) => each.targetField);
    requireFields(frame, [converted, sort.map((each) => each.field), include?.names, rowField, columnField, valueField]);
    if (rowField) {
      const column = (name) => frame.fields.find((field) => field.name === name).values;
      const cells = column(rowField).map((row, index) => `${row} ${column(columnField)[index]}`);
      assert.equal(new Set(cells).size, cells.length, "two series fall in one cell, and one would be hidden");
    }
    assert.ok(transformers.has(step.id), `no transformation ${step.id}`);
    [frame] = await firstValueFrom(grafana.transformDataFrame([step], [frame]));
  }
  requireFields(frame, [panel.options.xField, panel.fieldConfig.overrides.map(({ matcher }) => matcher.options)]);
  // A query over the time range gives its own curves.
  if (["trend", "timeseries"].includes(panel.type) && !panel.targets[0].range) {
    const [x, ...curves] = frame.fields;
    assert.equal(x.type, panel.type === "trend" ? "number" : "time");
    assert.ok(x.values.every((value, index) => Number.isFinite(value) && !(value <= x.values[index - 1])), "x does not rise");
    assert.ok(curves.length > 0 && curves.every((curve) => curve.type === "number"), "no numeric curves");
  }
  const columns = Object.fromEntries(frame.fields.map((field) => [field.name, field.values]));
  const links = linksOfValues(panel, frame, columns);
  return links ? { ...columns, links } : columns;
}

// Where a click on each row's value leads.
function linksOfValues(panel, frame, columns) {
  const style = panel.fieldConfig.overrides.find(({ matcher }) => matcher.options === "Value");
  const links = style?.properties.find(({ id }) => id === "links")?.value;
  if (!links) return undefined;
  const field = { ...frame.fields.find(({ name }) => name === "Value"), config: { links } };
  return field.values.map((_, row) => {
    const replace = (text) => text.replace(/\$\{__data\.fields\.(\w+)\}/g, (_, name) => columns[name][row]);
    return grafana.getLinksSupplier(frame, field, {}, replace)({ valueRowIndex: row })[0].href;
  });
}

async function main() {
  const dashboards = files.map((file) => JSON.parse(fs.readFileSync(file, "utf8")));
  checkShape(dashboards);
  const shown = {};
  for (const dashboard of dashboards) {
    const values = await choose(dashboard.templating.list);
    for (const panel of dashboard.panels.filter(({ datasource }) => datasource.type === "prometheus")) {
      const name = `${dashboard.uid}/${panel.title}`;
      shown[name] = await checkPanel(panel, values).catch((cause) => assert.fail(`${name}: ${cause.message}`));
    }
  }
  console.log(JSON.stringify(shown));
}

main();
