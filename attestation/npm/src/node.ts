import { readFile } from "node:fs/promises";

import { start } from "./machine.js";

await start(new Uint8Array(await readFile(new URL("nsgx_verify.wasm", import.meta.url))));

export * from "./verifier.js";
