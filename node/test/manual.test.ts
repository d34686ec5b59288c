import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";

import { testDefaultEngine } from "./support.ts";

const manual = readFileSync(new URL("../../docs/node.md", import.meta.url), "utf8");

testDefaultEngine("the manual's examples run as one program", (fixture) => {
  const blocks = [...manual.matchAll(/^```js\n(.*?)^```/gms)].map(([, code]) => code);
  const input = blocks.join("").replace("applyonce", import.meta.resolve("applyonce"));
  const options = { input, cwd: fixture.directory, encoding: "utf8" } as const;
  const output = execFileSync(process.execPath, ["--input-type", "module"], options);
  assert.match(output, /^ada \{ logins: 2.*Buffer 72 65 64.*ada \{ logins: 2.*undefined\n$/s);
  return Promise.resolve();
});

testDefaultEngine("the manual and the types list the addon's error codes", () => {
  const listCodes = (text: string) => new Set(text.match(/ERR_[A-Z_]+/g));
  const readSource = (path: string) => readFileSync(new URL(path, import.meta.url), "utf8");
  const declared = listCodes(readSource("../src/errors.ts"));
  assert.deepEqual(listCodes(manual), declared);
  assert.deepEqual(
    listCodes(
      ["failure", "reader", "transfer"]
        .map((name) => readSource(`../native/src/${name}.rs`))
        .join(),
    ).difference(declared),
    new Set(),
  );
  return Promise.resolve();
});
