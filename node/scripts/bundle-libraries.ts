/**
 * Copies the shared libraries of a prebuilt RocksDB beside the addon, as `auditwheel` does for
 * Python, and isolates them from the other libraries of a Node.js process.
 */

import { readFileSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";

import { runCommand } from "./run-command.ts";

const SYSTEM_LIBRARY = /^(\/usr)?\/lib/;

/** Node.js has already loaded the system's libstdc++, which can be too old under the same name. */
function getBundledName(path: string): string {
  return basename(path).replace(".so", "-applyonce.so");
}

export function bundleLibraries(addonPath: string): void {
  const listed = runCommand("ldd", addonPath).match(/(?<= => )\/.+(?= \(0x)/g) ?? [];
  const libraries = listed.filter((path) => !SYSTEM_LIBRARY.test(path));
  if (libraries.length === 0) return;
  runCommand("sh", "-c", "command -v patchelf || scripts/install-package patchelf patchelf");
  const renames = libraries.flatMap((path) => [
    "--replace-needed",
    basename(path),
    getBundledName(path),
  ]);
  const relink = (path: string) => {
    runCommand("patchelf", ...renames, path);
    runCommand("patchelf", "--set-rpath", "$ORIGIN", path);
  };
  for (const library of libraries) {
    const copy = join(dirname(addonPath), getBundledName(library));
    runCommand("strip", "--strip-unneeded", "-o", copy, library);
    weakenUniqueSymbols(copy);
    runCommand("patchelf", "--set-soname", getBundledName(library), copy);
    relink(copy);
  }
  relink(addonPath);
}

/**
 * Changes the binding of each `STB_GNU_UNIQUE` symbol to `STB_WEAK`, as `-fno-gnu-unique` would. The
 * loader shares a unique symbol across the whole process, so this RocksDB would otherwise free its
 * cache blocks with the destructors of the one in `@harperfast/rocksdb-js`, and crash.
 */
function weakenUniqueSymbols(path: string): void {
  const STB_WEAK = 2;
  const STB_GNU_UNIQUE = 10;
  // The layout of `Elf64_Sym`, in which `st_info` has the binding in its high 4 bits.
  const SYMBOL_BYTES = 24;
  const INFO_OFFSET = 4;

  const sections = runCommand("readelf", "--section-headers", "--wide", path);
  const [, offset, size] = / DYNSYM +\w{16} (\w+) (\w+) 18 /.exec(sections) ?? [];
  if (!offset || !size) throw new Error(`${path} has no 64-bit dynamic symbol table`);
  const library = readFileSync(path);
  const symbols = library.subarray(parseInt(offset, 16)).subarray(0, parseInt(size, 16));
  for (let index = INFO_OFFSET; index < symbols.length; index += SYMBOL_BYTES) {
    const info = symbols.readUInt8(index);
    if (info >> 4 === STB_GNU_UNIQUE) symbols[index] = (STB_WEAK << 4) | (info & 0xf);
  }
  writeFileSync(path, library);
}
