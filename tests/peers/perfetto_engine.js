// Runs Perfetto's WebAssembly trace processor, which expects to be a browser's worker. Requests come from
// standard input and replies go to standard output. Usage: node perfetto_engine.js ENGINE_BUNDLE
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const bundle = process.argv[2];

class XMLHttpRequest {
  open(_method, name) {
    this.file = path.join(path.dirname(bundle), name);
  }
  send() {
    this.response = fs.readFileSync(this.file);
  }
}

const worker = vm.createContext({
  XMLHttpRequest,
  WorkerGlobalScope: class {},
  importScripts() {},
  location: { href: "http://localhost/" },
  console: new console.Console(process.stderr),
  ...{ Uint8Array, TextDecoder, URL, crypto, performance, setTimeout, clearTimeout },
});
worker.self = worker;
vm.runInContext(fs.readFileSync(bundle, "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
// The engine finishes starting in a promise.
setImmediate(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
