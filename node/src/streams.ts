/** Connects Node.js streams to the addon's pipes. */

import { Readable } from "node:stream";
import { isUint8Array } from "node:util/types";

import { callNative, createInvalidError, throwNativeError } from "./errors.ts";
import type { NativePipe, NativeResponse } from "./native.ts";
import type { Session } from "./session.ts";

/** A stream, any other iterable of chunks, or all the bytes. */
export type ByteSource = AsyncIterable<Uint8Array> | Iterable<Uint8Array> | Uint8Array;

/** The addon copies each chunk on the event loop, so larger ones are split. */
const MAX_CHUNK_BYTES = 1 << 20;

function request(pipe: NativePipe, chunk?: Uint8Array): Promise<NativeResponse> {
  return callNative(() => pipe.request(chunk)).catch(throwNativeError);
}

/** The output of `transfer`, which starts at the first read and is paced by the reader. */
export function createExportStream(session: Session, transfer: object): Readable {
  session.checkOpen();
  async function* readChunks(): AsyncGenerator<Buffer> {
    await session.batcher.flush();
    const pipe = session.call((handle) => handle.startTransfer(JSON.stringify(transfer)));
    const closePipe = session.trackPipe(pipe);
    try {
      for (;;) {
        const [, chunk] = await request(pipe);
        if (chunk === null) return;
        yield chunk;
      }
    } finally {
      closePipe();
    }
  }
  return Readable.from(readChunks(), { objectMode: false });
}

export async function* iterateChunks(source: ByteSource): AsyncGenerator<Uint8Array> {
  for await (const chunk of isUint8Array(source) ? [source] : source) {
    if (!isUint8Array(chunk)) throw createInvalidError("a stream must yield bytes");
    for (let offset = 0; offset < chunk.length; offset += MAX_CHUNK_BYTES) {
      yield chunk.subarray(offset, offset + MAX_CHUNK_BYTES);
    }
  }
}

/** Sends `source` to the job of `pipe`, and waits for the job to end. */
export async function sendStream(pipe: NativePipe, source: ByteSource): Promise<void> {
  try {
    for await (const chunk of iterateChunks(source)) await request(pipe, chunk);
  } catch (error) {
    // An empty chunk fails the job. A retry must not begin before the job has cleaned up.
    await Promise.try(() => request(pipe, Buffer.alloc(0))).catch(() => undefined);
    throw error;
  }
  await request(pipe);
}

/** Runs `transfer` on `source`, after the writes that have been made so far. */
export async function importStream(
  session: Session,
  transfer: object,
  source: ByteSource,
): Promise<void> {
  await session.batcher.flush();
  const pipe = session.call((handle) => handle.startTransfer(JSON.stringify(transfer)));
  await sendStream(pipe, source).finally(session.trackPipe(pipe));
}
