import { start } from "./machine.js";

const answer = await fetch(new URL("nsgx_verify.wasm", import.meta.url));
if (!answer.ok) {
  throw new Error(`cannot load ${answer.url}: status ${answer.status}`);
}
await start(await answer.arrayBuffer());

export * from "./verifier.js";
