import { spawnSync } from "node:child_process";
import { join } from "node:path";

/**
 * Runs a command in the root of the checkout, and returns its output. If it fails, it has printed
 * why, and this process exits.
 */
export function runCommand(command: string, ...args: string[]): string {
  const { status, stdout, error } = spawnSync(command, args, {
    cwd: join(import.meta.dirname, "../.."),
    encoding: "utf8",
    maxBuffer: Infinity,
    stdio: ["ignore", "pipe", "inherit"],
  });
  if (error) throw error;
  if (status !== 0) process.exit(status ?? 1);
  return stdout;
}
