/** Length-prefixed messages on a socket. */

import { once } from "node:events";
import type { Socket } from "node:net";

const LENGTH_BYTES = 4;

export async function writeFrame(
  socket: Socket,
  bytes: Buffer,
  signal: AbortSignal,
): Promise<void> {
  const length = Buffer.alloc(LENGTH_BYTES);
  length.writeUInt32BE(bytes.length);
  if (!socket.write(Buffer.concat([length, bytes]))) await once(socket, "drain", { signal });
}

/** Yields the frames that each chunk of `socket` completes. */
export async function* readFrames(socket: Socket): AsyncGenerator<Buffer[]> {
  let unread = Buffer.alloc(0);
  for await (const chunk of socket as AsyncIterable<Buffer>) {
    unread = Buffer.concat([unread, chunk]);
    const frames = [];
    while (unread.length >= LENGTH_BYTES) {
      const end = LENGTH_BYTES + unread.readUInt32BE();
      if (unread.length < end) break;
      frames.push(unread.subarray(LENGTH_BYTES, end));
      unread = unread.subarray(end);
    }
    if (frames.length > 0) yield frames;
  }
}
