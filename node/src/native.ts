/** Loads the addon, and declares what `../native` exports. */

import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { fileURLToPath } from "node:url";

import { StoreError } from "./errors.ts";
import { getPlatformName } from "./platform.ts";

export type NativeResponse = [json: string | null, bytes: Buffer | null];

export interface NativeCursor {
  readPage(maxCount: number): string;
  close(): void;
}

export interface NativeReader {
  get(address: Uint8Array): string | Buffer | null;
  getEntry(address: Uint8Array): string;
  openCursor(query: string): NativeCursor;
  createView(): NativeReader;
  release(): void;
}

export interface NativePipe {
  request(chunk?: Uint8Array): Promise<NativeResponse>;
  close(): void;
}

export interface NativeHandle {
  getNode(): string;
  createReader(): NativeReader;
  submit(batch: Uint8Array): Promise<NativeResponse>;
  runCommand(command: string, bytes?: Uint8Array): Promise<NativeResponse>;
  startTransfer(transfer: string): NativePipe;
  openLog(query: string, receipts?: Uint8Array): NativePipe;
  openChanges(query: string): [pipe: NativePipe, position: string, view: NativeReader | null];
  encodeTransaction(input: Uint8Array): Buffer;
  decodeTransaction(encoded: Uint8Array): string;
  close(): Promise<NativeResponse>;
}

interface Addon {
  openHandle(path: string, options: string, maxQueuedBytes: number): NativeHandle;
  startRestore(path: string, options: string, markers?: Uint8Array): NativePipe;
  releaseResources(): void;
}

/** Prefers the addon that `npm run build` put in this package to the platform's prebuilt one. */
function loadAddon(): Addon {
  const require = createRequire(import.meta.url);
  const platform = getPlatformName();
  const builtPath = fileURLToPath(new URL(`../addon/${platform}/applyonce.node`, import.meta.url));
  try {
    return require(existsSync(builtPath) ? builtPath : `applyonce-${platform}`) as Addon;
  } catch (cause) {
    const message =
      `cannot load the addon for ${platform}; install the package applyonce-${platform}, ` +
      'or run "npm run build" in a checkout';
    throw new StoreError({ code: "ERR_UNSUPPORTED", message }, { cause });
  }
}

export const addon = loadAddon();

process.once("exit", () => {
  addon.releaseResources();
});
