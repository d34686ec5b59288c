/** Orders the commands of one handle. The addon runs each command on a new thread. */

import { isUint8Array } from "node:util/types";

import type { NativeHandle, NativeResponse } from "./native.ts";

/** The commands whose time grows with the store's size. Later commands do not wait for them. */
const LONG_COMMANDS = new Set(
  "createIndex dropIndex listViolations getDigest purge compact verify".split(" "),
);
/** An estimate of the memory that a queued command's promises and closures take. */
const COMMAND_OVERHEAD_BYTES = 1024;

/** Runs short commands one at a time, in FIFO order. A long one starts after those before it. */
export class CommandQueue {
  readonly #handle: NativeHandle;
  readonly #longCommands = new Set<Promise<unknown>>();
  #lastShortCommand: Promise<unknown> = Promise.resolve();
  #queuedBytes = 0;

  constructor(handle: NativeHandle) {
    this.#handle = handle;
  }

  /** The size of the short commands that have no result yet. */
  get queuedBytes(): number {
    return this.#queuedBytes;
  }

  /** Runs `command` in its turn, and not before `earlierWrites` resolves. */
  run(
    command: object,
    bytes: Uint8Array | undefined,
    earlierWrites: Promise<void>,
  ): Promise<NativeResponse> {
    const text = JSON.stringify(command);
    const ready = Promise.all([earlierWrites, this.#lastShortCommand]);
    const response = ready.then(() => this.#handle.runCommand(text, bytes));
    if (Object.keys(command).some((name) => LONG_COMMANDS.has(name))) {
      const remove = () => this.#longCommands.delete(response);
      this.#longCommands.add(response);
      response.then(remove, remove);
    } else {
      const argumentBytes = isUint8Array(bytes) ? bytes.length : 0;
      const sizeBytes = COMMAND_OVERHEAD_BYTES + text.length + argumentBytes;
      const remove = () => (this.#queuedBytes -= sizeBytes);
      this.#queuedBytes += sizeBytes;
      this.#lastShortCommand = response.then(remove, remove);
    }
    return response;
  }

  async waitForShortCommands(): Promise<void> {
    await this.#lastShortCommand;
  }

  async waitForAllCommands(): Promise<void> {
    await Promise.allSettled([this.#lastShortCommand, ...this.#longCommands]);
  }
}
