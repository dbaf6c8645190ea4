// The C interface of nsgx_verify.h, as WebAssembly has it.

/** A file's contents. */
export type File = Uint8Array | ArrayBuffer | string;

export type Adder = (verifier: number, file: number, size: number) => number;

interface Exports {
  memory: WebAssembly.Memory;
  nsgx_reserve(size: number): number;
  nsgx_release(memory: number, size: number): void;
  nsgx_verifier_new(): number;
  nsgx_verifier_free(verifier: number): void;
  nsgx_set_policy: Adder;
  nsgx_add_certificates: Adder;
  nsgx_add_crl: Adder;
  nsgx_add_trust_root: Adder;
  nsgx_add_advisories: Adder;
  nsgx_set_time(verifier: number, seconds: bigint): number;
  nsgx_verify(verifier: number, ...filesAndEnclave: number[]): number;
  nsgx_verify_snp(verifier: number, ...files: number[]): number;
  nsgx_inspect(file: number, size: number): number;
  nsgx_error(): number;
  nsgx_verdict(): number;
}

export let machine: Exports;

export async function start(code: BufferSource): Promise<void> {
  machine = (await WebAssembly.instantiate(code)).instance.exports as unknown as Exports;
}

/** Calls `use` with the address and the size of a copy in the machine's memory. */
export function withFile<T>(file: File, use: (address: number, size: number) => T): T {
  const bytes = bytesOf(file);
  const address = machine.nsgx_reserve(bytes.length) >>> 0;
  try {
    new Uint8Array(machine.memory.buffer).set(bytes, address);
    return use(address, bytes.length);
  } finally {
    machine.nsgx_release(address, bytes.length);
  }
}

function bytesOf(file: File): Uint8Array {
  if (typeof file === "string") {
    return new TextEncoder().encode(file);
  } else if (ArrayBuffer.isView(file)) {
    return new Uint8Array(file.buffer, file.byteOffset, file.byteLength);
  } else if (file instanceof ArrayBuffer) {
    return new Uint8Array(file);
  }
  throw new TypeError("wanted a file's contents: a Uint8Array, an ArrayBuffer or a string");
}

/** A C string, without its NUL. */
export function stringAt(address: number): Uint8Array {
  const rest = new Uint8Array(machine.memory.buffer, address >>> 0);
  return rest.subarray(0, rest.indexOf(0));
}

export function textAt(address: number): string {
  return new TextDecoder().decode(stringAt(address));
}

/** The machine's JSON has each member on a line. A number that JavaScript would round is a bigint. */
export function jsonAt(address: number): unknown {
  const marked = textAt(address).replace(/^( *"\w+": )(\d{16,})/gm, '$1{"bigint": "$2"}');
  return JSON.parse(marked, (_, value) => (value?.bigint ? BigInt(value.bigint) : value));
}
