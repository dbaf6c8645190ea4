// run.js node|browser CASE...: prints the installed package's results for these folders.
import { spawn } from "node:child_process";
import { readFileSync, readdirSync } from "node:fs";
import { createServer } from "node:http";
import { basename, join } from "node:path";
import { text } from "node:stream/consumers";

import { judge } from "./judge.js";

const [place, ...folders] = process.argv.slice(2);
const cases = folders.map((folder) =>
  Object.fromEntries(readdirSync(folder).map((name) => [name, [...readFileSync(join(folder, name))]])),
);

const PAGE = `<script type="module">
  const run = async () => {
    const [nsgx, { judge }] = [await import("/browser.js"), await import("/judge.js")];
    const cases = await (await fetch("/cases")).json();
    return cases.map((files) => judge(nsgx, files)).join("\\n");
  };
  fetch("/results", { method: "POST", body: await run().catch((error) => error.stack) });
</script>`;

function inBrowser(done) {
  let browser;
  const server = createServer(async (request, answer) => {
    const name = basename(request.url);
    const send = (type, body) => answer.setHeader("content-type", type).end(body);
    if (name === "") return send("text/html", PAGE);
    if (name === "cases") return send("application/json", JSON.stringify(cases));
    if (name === "judge.js") return send("text/javascript", readFileSync(name));
    if (/\.(js|wasm)$/.test(name)) {
      const type = name.endsWith("js") ? "text/javascript" : "application/wasm";
      return send(type, readFileSync(join("node_modules/nsgx-verify/dist", name)));
    }
    if (name === "results") {
      done(await text(request));
      browser.kill();
    }
    answer.end();
  });
  server.listen(0, "127.0.0.1", () => {
    const flags = `headless disable-gpu disable-quic no-first-run disable-background-networking
      disable-component-update disable-sync no-proxy-server user-data-dir=profile`.split(/\s+/);
    // Chromium's sandbox does not start as root.
    if (process.getuid() === 0) flags.push("no-sandbox");
    const url = `http://127.0.0.1:${server.address().port}/`;
    browser = spawn("chromium", [...flags.map((flag) => `--${flag}`), url], { stdio: "ignore" });
    browser.on("exit", () => {
      server.close();
      server.closeAllConnections();
    });
  });
}

if (place === "browser") {
  inBrowser(console.log);
} else {
  const nsgx = await import("nsgx-verify");
  cases.forEach((files) => console.log(judge(nsgx, files)));
}
