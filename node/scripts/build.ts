/**
 * Builds the addon into `addon/PLATFORM`, and the JavaScript and its declarations into `dist`.
 *
 *     --debug          uses Cargo's dev profile
 *     --workspace      selects the features that `scripts/test` does, so that its build is reused
 *     --from-source    links a RocksDB that Cargo builds, which takes about 10 minutes on 2 cores
 */

import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";

import { getPlatformName } from "../src/platform.ts";
import { bundleLibraries } from "./bundle-libraries.ts";
import { runCommand } from "./run-command.ts";

const packageDirectory = join(import.meta.dirname, "..");
const flag = { type: "boolean" } as const;
const flags = parseArgs({ options: { debug: flag, workspace: flag, "from-source": flag } }).values;

/** Returns the path of the shared library that Cargo built. */
function buildLibrary(): string {
  // Selecting an example makes Cargo include the features of dev-dependencies, as the tests do.
  const selection = flags.workspace
    ? ["--workspace", "--lib", "--example", "secondary_index"]
    : ["--package", "applyonce-node"];
  const args = ["build", "--locked", "--all-features", ...selection];
  args.push("--message-format", "json-render-diagnostics");
  if (!flags.debug) args.push("--release");
  const messages = flags["from-source"]
    ? runCommand("cargo", ...args)
    : runCommand("scripts/with-rocksdb", "cargo", ...args);
  for (const line of messages.trim().split("\n")) {
    const message = JSON.parse(line) as { target?: { name: string }; filenames?: string[] };
    const path = message.target?.name === "applyonce_node" ? message.filenames?.[0] : undefined;
    if (path) return path;
  }
  throw new Error("Cargo did not build applyonce-node");
}

const libraryPath = buildLibrary();
const outputDirectory = join(packageDirectory, "addon", getPlatformName());
const addonPath = join(outputDirectory, "applyonce.node");
rmSync(outputDirectory, { recursive: true, force: true });
mkdirSync(outputDirectory, { recursive: true });
copyFileSync(libraryPath, addonPath);
if (process.platform === "linux") bundleLibraries(addonPath);

rmSync(join(packageDirectory, "dist"), { recursive: true, force: true });
execFileSync("npx", ["--no", "--", "tsc", "--project", "tsconfig.build.json"], {
  cwd: packageDirectory,
  stdio: "inherit",
});
