/** Converts keys to and from the bytes that `ordered-binary` defines. */

import { isUint8Array } from "node:util/types";

import { readKey, writeKey } from "ordered-binary";

import { StoreError, createInvalidError } from "./errors.ts";
import type { Key } from "./types.ts";
import { toBase64 } from "./values.ts";

/** The space that {@link encodeKey} needs. The store's limit is lower, and the addon checks it. */
export const KEY_SPACE_BYTES = 4096;

/** A key in the addon's JSON: its text if it is UTF-8, and otherwise its bytes. */
export type NativeKey = string | Buffer | { $base64: string };

export type KeyEncoding = "ordered-binary" | "binary";

// eslint-disable-next-line no-control-regex -- these bytes are the encoding's tags and separators
const HAS_CONTROL_BYTE = /[\0-\x1b]/;
/** From this length on, `writeKey` does not escape the characters of `NEEDS_ESCAPE`. */
const UNESCAPED_STRING_LENGTH = 64;
// eslint-disable-next-line no-control-regex -- `readKey` takes these for separators and escapes
const NEEDS_ESCAPE = /[\0-\x04]/;
const scratch = Buffer.alloc(KEY_SPACE_BYTES);

function checkString(text: string): void {
  if (!text.isWellFormed()) throw createInvalidError("a key cannot contain a lone surrogate");
  if (text.length >= UNESCAPED_STRING_LENGTH && NEEDS_ESCAPE.test(text)) {
    throw createInvalidError(
      `a string of ${UNESCAPED_STRING_LENGTH} or more characters in a key cannot contain ` +
        "U+0000 to U+0004; use an array or a Buffer",
    );
  }
}

/** Replaces -0, which `writeKey` encodes as a string, by 0, and checks each string. */
function normalizeKey(key: Key): Key {
  if (typeof key === "string") checkString(key);
  else if (typeof key === "symbol") checkString(key.description ?? "");
  else if (Array.isArray(key)) return key.map(normalizeKey);
  return key === 0 ? 0 : key;
}

/** Writes `key` at `offset`, and returns its end. `target` must have `KEY_SPACE_BYTES` there. */
export function encodeKey(key: Key, target: Buffer, offset: number): number {
  let end = Infinity;
  try {
    end = writeKey(normalizeKey(key), target, offset);
  } catch (error) {
    if (error instanceof StoreError) throw error;
    // The library's message would contain the key.
    if (!(error instanceof RangeError)) {
      throw createInvalidError("a key must be a primitive, a Buffer, or an array of those");
    }
  }
  // `writeKey` writes a few bytes past the end of a key.
  if (end - offset > KEY_SPACE_BYTES - 16) {
    throw createInvalidError("the key is longer than the limit of 1024 bytes");
  }
  return end;
}

export function toNativeKey(key: Key): { $base64: string } {
  return { $base64: toBase64(scratch.subarray(0, encodeKey(key, scratch, 0))) };
}

export function fromNativeKey(key: NativeKey, encoding: KeyEncoding | undefined): Key {
  if (typeof key === "string" && encoding !== "binary" && !HAS_CONTROL_BYTE.test(key)) return key;
  let bytes: Buffer;
  if (typeof key === "string") bytes = Buffer.from(key);
  else bytes = isUint8Array(key) ? key : Buffer.from(key.$base64, "base64");
  return encoding === "binary" ? bytes : decodeKey(bytes);
}

/** Returns the key whose encoding is `bytes`, or `bytes` if `ordered-binary` finds none. */
function decodeKey(bytes: Buffer): Key {
  try {
    // `readKey` reads a few bytes past the end of a key.
    scratch.fill(0, bytes.copy(scratch), bytes.length + 16);
    const key = readKey(scratch, 0, bytes.length);
    if (hasEncoding(key, bytes)) return key;
    // `readKey` unwraps an array of one number, although the number alone has a shorter encoding.
    if (hasEncoding([key], bytes)) return [key];
  } catch {
    // A Buffer key, or one from another language, can have any bytes.
  }
  return bytes;
}

function hasEncoding(key: Key, bytes: Buffer): boolean {
  if (encodeKey(key, scratch, 0) !== bytes.length) return false;
  // For short keys, a loop is faster than a call to `Buffer.compare`.
  for (let index = 0; index < bytes.length; index++) {
    if (scratch[index] !== bytes[index]) return false;
  }
  return true;
}
