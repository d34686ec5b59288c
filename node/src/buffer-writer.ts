import { createInvalidError } from "./errors.ts";
import { KEY_SPACE_BYTES, encodeKey } from "./keys.ts";
import type { Key } from "./types.ts";

/** Up to this length, a loop copies a string faster than a call into Node.js. */
const SHORT_TEXT_LENGTH = 64;
const LENGTH_BYTES = 4;
const QUOTE = 0x22;

/** What `Buffer.write` calls after parsing its arguments. `ordered-binary` relies on it too. */
interface FastWrite {
  utf8Write(text: string, offset: number, maxBytes: number): number;
}

/** A growing buffer of little-endian numbers and of *sections*: a 32-bit length, then the bytes. */
export class BufferWriter {
  offset = 0;
  #buffer: Buffer;
  #view: DataView;
  readonly #initialBytes: number;

  constructor(initialBytes: number) {
    this.#initialBytes = initialBytes;
    this.#buffer = Buffer.allocUnsafeSlow(initialBytes);
    this.#view = new DataView(this.#buffer.buffer);
  }

  /** The whole buffer, of which the bytes from `offset` on are undefined. */
  get buffer(): Buffer {
    return this.#buffer;
  }

  /** What has been written. It is valid until the next write. */
  getBytes(): Buffer {
    return this.#buffer.subarray(0, this.offset);
  }

  /** Empties the buffer, and replaces it if it has grown past `maxRetainedBytes`. */
  reset(maxRetainedBytes: number): void {
    this.offset = 0;
    if (this.#buffer.length > maxRetainedBytes) this.#resize(this.#initialBytes);
  }

  #reserve(byteCount: number): void {
    const end = this.offset + byteCount;
    if (end > this.#buffer.length) this.#resize(Math.max(end, 2 * this.#buffer.length));
  }

  #resize(capacity: number): void {
    if (capacity >= 2 ** 32) throw createInvalidError("the transaction exceeds its size limit");
    // `ordered-binary` makes a view that is rounded up to whole 32-bit words.
    const buffer = Buffer.allocUnsafeSlow(4 * Math.ceil(capacity / 4));
    this.#buffer.copy(buffer, 0, 0, this.offset);
    this.#buffer = buffer;
    this.#view = new DataView(buffer.buffer);
  }

  writeTag(tag: number): void {
    this.#reserve(1);
    this.#buffer[this.offset++] = tag;
  }

  writeFloat(tag: number, value: number): void {
    this.#reserve(9);
    this.#buffer[this.offset] = tag;
    this.#view.setFloat64(this.offset + 1, value, true);
    this.offset += 9;
  }

  writeUint64(tag: number, value: bigint): void {
    this.#reserve(9);
    this.#buffer[this.offset] = tag;
    this.#view.setBigUint64(this.offset + 1, value, true);
    this.offset += 9;
  }

  /** Returns the offset to pass to {@link endSection}. */
  beginSection(): number {
    this.#reserve(LENGTH_BYTES);
    return (this.offset += LENGTH_BYTES);
  }

  endSection(start: number): void {
    this.#view.setUint32(start - LENGTH_BYTES, this.offset - start, true);
  }

  /** Appends `bytes` without a length. */
  append(bytes: Uint8Array): void {
    this.#reserve(bytes.length);
    this.#buffer.set(bytes, this.offset);
    this.offset += bytes.length;
  }

  writeBytes(bytes: Uint8Array): void {
    const start = this.beginSection();
    this.append(bytes);
    this.endSection(start);
  }

  writeKey(key: Key): void {
    this.#reserve(LENGTH_BYTES + KEY_SPACE_BYTES);
    const start = this.offset + LENGTH_BYTES;
    this.offset = encodeKey(key, this.#buffer, start);
    this.endSection(start);
  }

  writeText(text: string): void {
    const length = text.length;
    if (length <= SHORT_TEXT_LENGTH) {
      this.#reserve(LENGTH_BYTES + length);
      const buffer = this.#buffer;
      const start = this.offset + LENGTH_BYTES;
      let allBits = 0;
      for (let index = 0; index < length; index++) {
        const code = text.charCodeAt(index);
        allBits |= code;
        buffer[start + index] = code;
      }
      if (allBits < 0x80) {
        this.offset = start + length;
        this.endSection(start);
        return;
      }
    }
    const start = this.beginSection();
    this.#reserve(Buffer.byteLength(text));
    this.offset += this.#buffer.write(text, start);
    this.endSection(start);
  }

  /**
   * Writes `tag` and then `text` between quotes, without escapes. If `text` has no UTF-8 encoding,
   * it writes nothing and returns false.
   */
  writeQuotedText(tag: number, text: string): boolean {
    if (!text.isWellFormed()) return false;
    const maxBytes = text.length > SHORT_TEXT_LENGTH ? Buffer.byteLength(text) : 3 * text.length;
    this.#reserve(1 + LENGTH_BYTES + maxBytes + 2);
    const buffer = this.#buffer as Buffer & FastWrite;
    const start = this.offset + 1 + LENGTH_BYTES;
    const end = start + 1 + buffer.utf8Write(text, start + 1, maxBytes);
    buffer[this.offset] = tag;
    buffer[start] = QUOTE;
    buffer[end] = QUOTE;
    this.offset = end + 1;
    this.endSection(start);
    return true;
  }
}
