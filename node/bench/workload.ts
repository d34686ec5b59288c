/** The document workload. Its parameters and every choice in it are drawn from a seed. */

import type { ReplicatedTransaction } from "applyonce";

export const TABLE = "documents";
export const INDEXED_FIELD = "city";
export const BATCH_SIZE = 1000;
const FIELDS = [INDEXED_FIELD, "name", "email", "company", "street", "phone", "title", "note"];
const ORIGINS = ["east", "north", "south", "west"];
const ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789";
const FIRST_VERSION = 1.75e12;
const ULP_MS = 2 ** -12;

export type Document = Record<string, string>;

export type DocumentWrite = { table: string; key: string } & (
  { op: "put"; fields: Document } | { op: "patch"; set: Document } | { op: "delete" }
);

export interface Delivery extends ReplicatedTransaction {
  logKey: number;
  writes: [DocumentWrite];
}

export class Workload {
  readonly parameters;
  readonly #recordCount: number;
  readonly #text: Buffer;
  readonly #lastLogKeys = new Map<string, number>();
  #state: number;
  #version = FIRST_VERSION;

  constructor(seed: number, recordCount: number) {
    this.#state = seed;
    this.#recordCount = recordCount;
    this.parameters = {
      patchPercent: 55 + this.#drawInteger(11),
      deletePercent: 4 + this.#drawInteger(3),
      hotKeyPercent: 4 + this.#drawInteger(3),
      meanFieldLength: 24 + this.#drawInteger(5),
      cityCount: 5000 + this.#drawInteger(10_000),
    };
    const drawCharacter = () => ALPHABET.charCodeAt(this.#drawInteger(ALPHABET.length));
    this.#text = Buffer.from(Array.from({ length: 1 << 20 }, drawCharacter));
  }

  /** The puts that create the records from index `start` on, in key order. */
  createLoadBatch(start: number, count: number): Delivery[] {
    return Array.from({ length: Math.min(count, this.#recordCount - start) }, (_, offset) => {
      const key = formatKey(start + offset);
      return this.#deliver({ op: "put", table: TABLE, key, fields: this.#drawFields(FIELDS) });
    });
  }

  createBatch(): Delivery[] {
    return Array.from({ length: BATCH_SIZE }, () => this.#deliver(this.#drawWrite()));
  }

  /** Half of the keys come from the hot ones, which are spread evenly over the table. */
  drawKey(): string {
    const stride = this.#drawInteger(2) ? 1 : Math.round(100 / this.parameters.hotKeyPercent);
    return formatKey(stride * this.#drawInteger(Math.floor(this.#recordCount / stride)));
  }

  #drawWrite(): DocumentWrite {
    const { patchPercent, deletePercent } = this.parameters;
    const key = this.drawKey();
    const percentile = this.#drawInteger(100);
    if (percentile < deletePercent) return { op: "delete", table: TABLE, key };
    if (percentile >= deletePercent + patchPercent) {
      return { op: "put", table: TABLE, key, fields: this.#drawFields(FIELDS) };
    }
    const first = this.#drawInteger(FIELDS.length);
    const second = (first + 1 + this.#drawInteger(FIELDS.length - 1)) % FIELDS.length;
    const names = FIELDS.filter((_, index) => index === first || index === second);
    return { op: "patch", table: TABLE, key, set: this.#drawFields(names) };
  }

  #drawFields(names: string[]): Document {
    const fields: Document = {};
    for (const name of names) {
      const isIndexed = name === INDEXED_FIELD;
      const start = this.#drawInteger(isIndexed ? this.parameters.cityCount : (1 << 20) - 64);
      const length = this.parameters.meanFieldLength - 8 + (start % 17);
      fields[name] = this.#text.toString("latin1", start, start + length);
    }
    return fields;
  }

  #deliver(write: DocumentWrite): Delivery {
    const origin = ORIGINS[this.#drawInteger(ORIGINS.length)] ?? "";
    const logKey = (this.#version += ULP_MS * (1 + this.#drawInteger(40)));
    const prev = this.#lastLogKeys.get(origin);
    this.#lastLogKeys.set(origin, logKey);
    return { origin, logKey, prev, writes: [write] };
  }

  /** A Weyl sequence through MurmurHash3's finalizer. */
  #drawInteger(limit: number): number {
    let bits = (this.#state = (this.#state + 0x9e3779b9) | 0);
    bits = Math.imul(bits ^ (bits >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return Math.floor((((bits ^ (bits >>> 16)) >>> 0) / 2 ** 32) * limit);
  }
}

/** Returns 29 bytes, as a flat string such as a decoder yields. */
function formatKey(index: number): string {
  return Buffer.from(`customer:eu-west:${String(index).padStart(12, "0")}`).toString("latin1");
}
