import { checkMembers } from "./errors.ts";
import { toNativeKey } from "./keys.ts";
import type { Session } from "./session.ts";
import type { Fields, Key, TableEntry } from "./types.ts";

/** A body that is not where its residency says. */
export interface BodyTransfer {
  /** Whether this node must get the body from a holder, or drop it once the residents have it. */
  kind: "fetch" | "release";
  table: string;
  key: Key;
  /** The nodes of the residency; empty for all. */
  residents: string[];
  /** The message for the other nodes. It has no payload. */
  request: Buffer;
}

export interface ListTransfersOptions {
  /** The last transfer of the previous page. */
  after?: { table: string; key: Key };
  /** 1000 by default. */
  limit?: number;
}

const LIST_MEMBERS = new Set(["after", "limit"]);

/** Moves bodies between partial replicas. Each message is bytes for the host's transport. */
export class Bodies {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session) {
    this.#session = session;
  }

  /** The bodies that this node must fetch or release, in order of table and key. */
  async listTransfers(options: ListTransfersOptions = {}): Promise<BodyTransfer[]> {
    checkMembers("the options of listTransfers", options, LIST_MEMBERS);
    const { after, limit = 1000 } = options;
    const listTransfers = { after: after && [after.table, toNativeKey(after.key)], limit };
    const transfers = await this.#session.runCommand<BodyTransfer[]>({ body: { listTransfers } });
    for (const transfer of transfers) {
      transfer.key = this.#session.decodeKey(transfer.table, transfer.key);
    }
    return transfers;
  }

  /** A request for the body of any record, such as one that was evicted. */
  async request(table: string, key: Key): Promise<Buffer> {
    return this.#session.runBytesCommand({ body: { request: { table, key: toNativeKey(key) } } });
  }

  /** What this node holds of the requested body, if anything. It does not check who asks. */
  export(request: Uint8Array): Promise<Buffer | undefined> {
    return this.#session.runBytesCommand({ body: { export: {} } }, request);
  }

  /** Stores an exported body, and resolves to whether this node now lacks nothing of it. */
  install(body: Uint8Array): Promise<boolean> {
    return this.#session.runCommand({ body: { install: {} } }, body);
  }

  /** The record in an exported body, if it is whole. Nothing is stored. */
  async read<V = Fields>(body: Uint8Array): Promise<TableEntry<V> | undefined> {
    const command = { body: { read: {} } };
    const entry = await this.#session.runCommand<TableEntry<V> | undefined>(command, body);
    return entry && { ...entry, key: this.#session.decodeKey(entry.table, entry.key) };
  }

  /** A confirmation that this node is a resident with all of the body, once that is so. */
  confirm(request: Uint8Array): Promise<Buffer | undefined> {
    return this.#session.runBytesCommand({ body: { confirm: {} } }, request);
  }

  /**
   * Drops a body, given the confirmations of all its residents. Resolves to false if the record has
   * changed since `request` was made, and rejects with `ERR_LAST_COPY` if none has confirmed.
   */
  async release(request: Uint8Array, confirmations: readonly Uint8Array[]): Promise<boolean> {
    const messages = Buffer.concat([request, ...confirmations]);
    return this.#session.runCommand({ body: { release: {} } }, messages);
  }
}
