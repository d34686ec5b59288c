import { readFileSync } from "node:fs";

/** The suffix of this platform's prebuilt package, such as `linux-x64-gnu`. */
export function getPlatformName(): string {
  const name = `${process.platform}-${process.arch}`;
  return process.platform === "linux" ? `${name}-${usesMusl() ? "musl" : "gnu"}` : name;
}

function usesMusl(): boolean {
  try {
    return readFileSync("/proc/self/maps", "latin1").includes("/ld-musl-");
  } catch {
    return false;
  }
}
