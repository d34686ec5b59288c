/**
 * Packs what `npm run build` has built for a release, into the directory that is its argument: this
 * platform's package, which holds only the addon, and `applyonce` without an addon. The latter has
 * the package of each platform as an optional dependency, so npm installs the one that matches.
 */

import { execFileSync } from "node:child_process";
import { cpSync, mkdtempDisposableSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";

import manifest from "../package.json" with { type: "json" };
import { getPlatformName } from "../src/platform.ts";

/** The platforms of a release. Run this on each. */
const PLATFORMS = ["linux-x64-gnu", "linux-arm64-gnu"];

const packageDirectory = join(import.meta.dirname, "..");
const outputDirectory = resolve(process.argv[2] ?? ".");

/** Packs `packageManifest` with `files`, which maps each path in the package to its source. */
function packPackage(packageManifest: object, files: Record<string, string>): void {
  using directory = mkdtempDisposableSync(join(tmpdir(), "applyonce-pack-"));
  for (const [path, source] of Object.entries({ ...files, LICENSE: "LICENSE" })) {
    cpSync(join(packageDirectory, source), join(directory.path, path), { recursive: true });
  }
  writeFileSync(join(directory.path, "package.json"), JSON.stringify(packageManifest, null, 2));
  const args = ["pack", "--loglevel", "warn", "--pack-destination", outputDirectory];
  execFileSync("npm", args, { cwd: directory.path, stdio: "inherit" });
}

const { name, version, license, engines } = manifest;
const platform = getPlatformName();
const libc = { gnu: ["glibc"], musl: ["musl"] }[platform.split("-")[2] ?? ""];
packPackage(
  {
    name: `${name}-${platform}`,
    description: `The ${platform} addon of ${name}`,
    ...{ version, license, engines, os: [process.platform], cpu: [process.arch], libc },
    main: "applyonce.node",
  },
  { ".": join("addon", platform) },
);

const platformNames = [...new Set([...PLATFORMS, platform])].map((suffix) => `${name}-${suffix}`);
const optionalDependencies = Object.fromEntries(platformNames.map((name) => [name, version]));
packPackage(
  { ...manifest, scripts: undefined, devDependencies: undefined, optionalDependencies },
  { dist: "dist", "README.md": "README.md" },
);
