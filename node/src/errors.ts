import type { Identity } from "./types.ts";

/** The stable codes of {@link StoreError}. The manual explains each. */
export type ErrorCode =
  | "ERR_ALREADY_A_STORE"
  | "ERR_BAD_STREAM"
  | "ERR_BELOW_HORIZON"
  | "ERR_CHANGED"
  | "ERR_CHANGES_UNAVAILABLE"
  | "ERR_CLOSED"
  | "ERR_FENCED"
  | "ERR_IDENTITY_CONFLICT"
  | "ERR_INDEX_NOT_READY"
  | "ERR_INSTALL_CANCELLED"
  | "ERR_INTERNAL"
  | "ERR_INVALID"
  | "ERR_IN_USE"
  | "ERR_LAST_COPY"
  | "ERR_MERGE_REFUSED"
  | "ERR_MISMATCH"
  | "ERR_NEEDS_SNAPSHOT"
  | "ERR_NOT_A_NUMBER"
  | "ERR_NOT_A_STORE"
  | "ERR_NOT_CAPTURED"
  | "ERR_NO_BODY"
  | "ERR_NO_FIELD"
  | "ERR_NO_SPACE"
  | "ERR_OUTCOME_UNKNOWN"
  | "ERR_PANIC"
  | "ERR_READ_ONLY"
  | "ERR_STORAGE"
  | "ERR_TABLE_NOT_EMPTY"
  | "ERR_UNIQUE_VIOLATION"
  | "ERR_UNKNOWN_INDEX"
  | "ERR_UNSUPPORTED"
  | "ERR_VERSION_AHEAD"
  | "ERR_VIEW_EXPIRED";

export interface Failure {
  code: ErrorCode;
  message: string;
  retryable?: boolean;
  identity?: Identity;
}

/** Why a call failed. No message contains a record's value. */
export class StoreError extends Error {
  override readonly name = "StoreError";
  readonly code: ErrorCode;
  /** Whether the same call can succeed later, with no change to its input or the program. */
  readonly retryable: boolean;
  /** With `ERR_OUTCOME_UNKNOWN`: the transaction to look for with `hasReceived`. */
  declare readonly identity?: Identity;

  constructor(failure: Failure, options?: ErrorOptions) {
    super(failure.message, options);
    this.code = failure.code;
    this.retryable = failure.retryable ?? false;
    if (failure.identity) this.identity = failure.identity;
  }
}

export function createInvalidError(message: string): StoreError {
  return new StoreError({ code: "ERR_INVALID", message });
}

export function createClosedError(subject = "the store"): StoreError {
  return new StoreError({ code: "ERR_CLOSED", message: `${subject} is closed` });
}

/** Converts an error of the addon, whose message is a {@link Failure} as JSON. */
export function convertNativeError(error: unknown): Error {
  if (error instanceof StoreError) return error;
  const message = error instanceof Error ? error.message : String(error);
  if (message.startsWith(' {"code"')) return new StoreError(JSON.parse(message) as Failure);
  // napi-rs has rejected an argument's type.
  return new StoreError({ code: "ERR_INVALID", message }, { cause: error });
}

export function throwNativeError(error: unknown): never {
  throw convertNativeError(error);
}

export function callNative<T>(call: () => T): T {
  try {
    return call();
  } catch (error) {
    throwNativeError(error);
  }
}

/** Throws unless `value` is an object with only members in `names`, so that no typo is ignored. */
export function checkMembers(subject: string, value: unknown, names: ReadonlySet<string>): void {
  if (typeof value !== "object" || value === null) {
    throw createInvalidError(`${subject} must be an object`);
  }
  for (const name in value) {
    if (!names.has(name)) {
      const expected = [...names].join(", ");
      throw createInvalidError(`${subject} has the unknown member "${name}"; expected ${expected}`);
    }
  }
}
