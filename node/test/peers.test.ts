/** A host that migrates has `lmdb` and `@harperfast/rocksdb-js` in the same process. */

import assert from "node:assert/strict";

import { RocksDatabase } from "@harperfast/rocksdb-js";
import { open as openLmdb } from "lmdb";

import { testEachEngine } from "./support.ts";

testEachEngine("the addon's engines share nothing with those of its peers", async (fixture) => {
  const keys = Array.from({ length: 2000 }, (_, index) => `key-${index}`);
  const value = { text: "x".repeat(100) };
  const lmdb = openLmdb({ path: fixture.getPath("lmdb") });
  const rocks = RocksDatabase.open(fixture.getPath("rocks"));
  await Promise.all(keys.map((key) => lmdb.put(key, value)));
  for (const key of keys) rocks.putSync(key, value);
  rocks.flushSync();

  // Reading from files fills each block cache, and closing frees it.
  for (let round = 0; round < 4; round++) {
    await using store = fixture.open();
    const table = store.table("t");
    if (round === 0) await Promise.all(keys.map((key) => table.put(key, value)));
    for (const key of keys) {
      assert.deepEqual([rocks.getSync(key), lmdb.get(key), table.get(key)], [value, value, value]);
    }
  }
  rocks.close();
  await lmdb.close();
});
