/**
 * Converts field values to and from the JSON that the store holds.
 *
 * Bytes are `{"$base64": …}` and a Date is `{"$date": …}`. A BigInt stays a number, so that it can
 * be added to and indexed; if it is small enough to pass for a safe integer, it is spelled `5E0`.
 * A name that could be mistaken for one of the tags gets one more `$`.
 */

import { isDate, isUint8Array } from "node:util/types";

import { createInvalidError } from "./errors.ts";

/** Begins the name of a field that holds the entries of a computed index. */
export const COMPUTED_INDEX_PREFIX = "$index:";

const RESERVED_NAME = /^\$+(?:base64$|date$|index:)/;
const INTEGER = /^-?\d+$/;
const DOLLAR = 0x24;
const TAB = 0x09;
/** The store's limit. Stopping there also ends the recursion on a cycle. */
const MAX_NESTING = 100;

export function escapeName(name: string): string {
  return name.charCodeAt(0) === DOLLAR && RESERVED_NAME.test(name) ? `$${name}` : name;
}

function isEscapedName(name: string): boolean {
  return name.startsWith("$$") && RESERVED_NAME.test(name);
}

export function unescapeName(name: string): string {
  return isEscapedName(name) ? name.slice(1) : name;
}

/** Whether `value` is stored as its own enumerable members. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  return (
    Object.getPrototypeOf(value) === Object.prototype ||
    Object.prototype.toString.call(value) === "[object Object]"
  );
}

export function toBase64(bytes: Uint8Array): string {
  return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength).toString("base64");
}

export function stringifyValue(value: unknown, depth = 0): string {
  switch (typeof value) {
    case "string":
    case "boolean":
      return JSON.stringify(value);
    case "number":
      return stringifyNumber(value);
    case "bigint":
      return Number.isSafeInteger(Number(value)) ? `${value}E0` : String(value);
    case "undefined":
      return "null";
    case "object":
      return value === null ? "null" : stringifyObject(value, depth);
    default:
      throw createInvalidError(`a ${typeof value} cannot be stored`);
  }
}

function stringifyNumber(value: number): string {
  if (!Number.isFinite(value)) throw createInvalidError("NaN and Infinity cannot be stored");
  if (Object.is(value, -0)) return "-0";
  // Without the exponent it would be read as a BigInt.
  return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
}

function stringifyObject(value: object, depth: number): string {
  if (depth >= MAX_NESTING) {
    throw createInvalidError(`a value is cyclic, or nests deeper than ${MAX_NESTING} levels`);
  }
  if (Array.isArray(value)) {
    return `[${Array.from(value, (item) => stringifyValue(item, depth + 1)).join(",")}]`;
  }
  if (isRecord(value)) {
    const members = [];
    for (const name of Object.keys(value)) {
      if (value[name] === undefined) continue;
      members.push(`${JSON.stringify(escapeName(name))}:${stringifyValue(value[name], depth + 1)}`);
    }
    return `{${members.join(",")}}`;
  }
  if (isUint8Array(value)) return `{"$base64":"${toBase64(value)}"}`;
  if (isDate(value)) {
    if (Number.isNaN(value.getTime())) throw createInvalidError("an invalid Date cannot be stored");
    return `{"$date":"${value.toISOString()}"}`;
  }
  const type = Object.prototype.toString.call(value).slice("[object ".length, -1);
  throw createInvalidError(`a ${type} cannot be stored; use an object, an array or a Buffer`);
}

/** Parses text from the addon, which begins with a tab if it needs the slower reviver. */
export function parseOutput(text: string): unknown {
  if (text.charCodeAt(0) !== TAB) return JSON.parse(text);
  return JSON.parse(text, reviveValue as (name: string, value: unknown) => unknown);
}

function reviveValue(_name: string, value: unknown, { source = "" }: { source?: string }): unknown {
  if (typeof value === "number") {
    const isMarked = source.endsWith("E0");
    if (!isMarked && Number.isSafeInteger(value)) return value;
    const digits = isMarked ? source.slice(0, -2) : source;
    return INTEGER.test(digits) ? BigInt(digits) : value;
  }
  if (!isRecord(value)) return value;
  const names = Object.keys(value);
  if (names.length === 1) {
    if (typeof value.$base64 === "string") return Buffer.from(value.$base64, "base64");
    if (typeof value.$date === "string") return new Date(value.$date);
  }
  if (!names.some(isEscapedName)) return value;
  return Object.fromEntries(names.map((name) => [unescapeName(name), value[name]]));
}
