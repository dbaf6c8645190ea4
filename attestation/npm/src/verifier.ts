import { type Adder, type File, jsonAt, machine, stringAt, textAt, withFile } from "./machine.js";

export type { File };

/** The options of `nsgx verify`, with each file's contents in the place of its name. */
export interface Options {
  policy: File;
  certs?: File[];
  crls?: File[];
  /** They replace AMD's. */
  trustRoots?: File[];
  advisories?: File[];
  /** Judges certificates at this time, and not by the clock. */
  at?: Date;
}

export interface Check {
  name: string;
  outcome: "passed" | "failed" | "waived" | "not-checked";
  found: string;
  advisory?: string;
  wanted?: string;
  advice?: string;
}

/** Byte strings are in hex, and a number of 16 digits or more is a bigint. */
export interface Claims {
  enclave?: {
    mrenclave: string;
    mrsigner: string;
    isv_prod_id: number;
    isv_svn: number;
    report_data: string;
    debug: boolean;
    [claim: string]: unknown;
  };
  snp: { measurement: string; report_data: string; [claim: string]: unknown };
  tls?: { form: string; key_sha256: string; key_is_bound: boolean };
  [claim: string]: unknown;
}

/** What `nsgx verify --json` prints. */
export interface Verdict {
  version: number;
  verdict: "trusted" | "refused" | "unreadable" | "unavailable";
  trusted: boolean;
  error: string | null;
  advisories: { date: string; failed: string[]; waived: string[]; not_checked: string[] } | null;
  checks: Check[];
  claims: Claims | null;
}

/** What `nsgx inspect --json` prints. */
export type Document = { version: number; kind: string } & Partial<Claims>;

/** By `nsgx_status`, from 1. */
const KINDS = ["refused", "unreadable", "unavailable", "policy"] as const;
const UNREADABLE = 2;

/** Nothing was trusted. */
export class VerifyError extends Error {
  override name = "VerifyError";

  constructor(
    message: string,
    readonly kind: (typeof KINDS)[number],
    /** Of a verification, and not of a verifier's options. */
    readonly verdict?: Verdict,
  ) {
    super(message);
  }
}

function check(status: number, verdict?: Verdict): void {
  if (status !== 0) {
    throw new VerifyError(textAt(machine.nsgx_error()), KINDS[status - 1] ?? "refused", verdict);
  }
}

const unused = new FinalizationRegistry<number>((handle) => machine.nsgx_verifier_free(handle));

/** Holds a policy and certificates. A call that returns has trusted its input; any other throws. */
export class Verifier {
  readonly #handle = machine.nsgx_verifier_new();
  readonly #at?: Date;

  constructor({ policy, certs, crls, trustRoots, advisories, at, ...unknown }: Options) {
    unused.register(this, this.#handle);
    // A misspelt `crls` would check less than it seems to.
    for (const name of Object.keys(unknown)) {
      throw new TypeError(`there is no option ${name}`);
    }
    const add = (adder: Adder, files: File[] = []): void => {
      files.forEach((file) => check(withFile(file, (...copy) => adder(this.#handle, ...copy))));
    };
    add(machine.nsgx_set_policy, [policy]);
    add(machine.nsgx_add_trust_root, trustRoots);
    add(machine.nsgx_add_certificates, certs);
    add(machine.nsgx_add_advisories, advisories);
    add(machine.nsgx_add_crl, crls);
    this.#at = at;
  }

  /** Does what `nsgx verify` does. `reportData` replaces the policy's. */
  verify(evidence: File, reportData?: Uint8Array): Verdict {
    return this.#judge(evidence, reportData, (...files) =>
      machine.nsgx_verify(this.#handle, ...files, 0),
    );
  }

  /** Does what `nsgx verify-snp` does. */
  verifySnp(report: File, reportData?: Uint8Array): Verdict {
    return this.#judge(report, reportData, (...files) =>
      machine.nsgx_verify_snp(this.#handle, ...files),
    );
  }

  #judge(file: File, data: Uint8Array | undefined, call: (...files: number[]) => number): Verdict {
    const seconds = Math.floor((this.#at ?? new Date()).getTime() / 1000);
    check(machine.nsgx_set_time(this.#handle, BigInt(seconds)));
    const status = withFile(file, (...copy) =>
      data === undefined ? call(...copy, 0, 0) : withFile(data, (...own) => call(...copy, ...own)),
    );
    const verdict = jsonAt(machine.nsgx_verdict()) as Verdict;
    check(status, verdict);
    return verdict;
  }
}

/** What a file says of itself, unverified. */
export function inspect(file: File): Document {
  const json = withFile(file, machine.nsgx_inspect);
  check(json === 0 ? UNREADABLE : 0);
  const document = jsonAt(json) as Document;
  machine.nsgx_release(json, stringAt(json).length + 1);
  return document;
}
