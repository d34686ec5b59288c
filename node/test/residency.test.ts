/** Projections, body transfers and eviction. */

import assert from "node:assert/strict";

import type { OpenOptions } from "applyonce";

import { expectCode, listKeys, replicate, testEachEngine, waitUntil } from "./support.ts";

const PARTIAL: OpenOptions = {
  partialReplica: true,
  tables: { files: { stubFields: ["name"], stubIndexes: ["tags"] } },
};
const FILE = { name: "notes", text: "canary-body" };

testEachEngine("a node outside the residency gets only the stub fields", async (fixture) => {
  const [a, b, c, d] = ["a", "b", "c", "d"].map((node) => fixture.open({ ...PARTIAL, node }));
  assert.ok(a && b && c && d);
  await b.createIndex("tags", { table: "files", computed: true });
  await a.table("files").put(1, FILE, { residency: ["a"], index: { tags: ["draft"] } });
  await replicate(a, b);
  await c.install(a.snapshot({ forNode: "c" }));
  for await (const { bytes } of a.readLog({ forNode: "d" })) {
    await d.apply(d.decodeTransaction(bytes));
    assert.deepEqual(d.encodeTransaction(d.decodeTransaction(bytes)), bytes);
  }

  for (const store of [b, c, d]) {
    const entry = store.table("files").getEntry(1);
    assert.deepEqual([entry?.state, entry?.stubFields], ["relocated", { name: "notes" }]);
    assert.throws(() => store.table("files").get(1), expectCode("ERR_NO_BODY"));
    assert.equal(fixture.filesContain("canary-body", store.node), false);
    assert.equal(await store.getDigest(), await a.getDigest());
  }
  assert.deepEqual(listKeys(b.index("tags").find("draft")), [1]);
  const body = await a.bodies.export(await b.bodies.request("files", 1));
  assert.partialDeepStrictEqual(body && (await b.bodies.read(body)), { key: 1, value: FILE });

  const full = fixture.open({ node: "full", tables: PARTIAL.tables });
  await assert.rejects(replicate(a, full), expectCode("ERR_MISMATCH", /partialReplica/));
});

testEachEngine("a body moves to its new resident before the old one drops it", async (fixture) => {
  const [a, b] = [fixture.open(PARTIAL), fixture.open({ ...PARTIAL, node: "b" })];
  await a.table("files").put(["f", 1], FILE, { residency: ["a"] });
  await replicate(a, b);
  await a.table("files").relocate(["f", 1], ["b"]);
  await replicate(a, b);

  const [release] = await a.bodies.listTransfers();
  const [fetch] = await b.bodies.listTransfers();
  assert.ok(release && fetch);
  assert.deepEqual([release.kind, fetch.kind, fetch.key], ["release", "fetch", ["f", 1]]);
  assert.deepEqual(await b.bodies.listTransfers({ after: fetch }), []);
  assert.equal(await b.bodies.confirm(release.request), undefined);
  await assert.rejects(a.bodies.release(release.request, []), expectCode("ERR_LAST_COPY"));
  await assert.rejects(b.bodies.install(Buffer.from("junk")), expectCode("ERR_INVALID"));

  const body = await a.bodies.export(fetch.request);
  assert.equal(body && (await b.bodies.install(body)), true);
  assert.deepEqual(b.table("files").get(["f", 1]), FILE);
  const confirmation = await b.bodies.confirm(release.request);
  assert.equal(confirmation && (await a.bodies.release(release.request, [confirmation])), true);
  await a.purge();
  assert.equal(fixture.filesContain("canary-body"), false);
});

testEachEngine("eviction drops an unchanged body, and only in a cache", async (fixture) => {
  const store = fixture.open({ tables: { cache: { cache: true, stubFields: ["name"] } } });
  const [cache, files] = [store.table("cache"), store.table("files")];
  await Promise.all([cache.put(1, FILE), files.put(1, FILE)]);
  await assert.rejects(files.evict(files.inspect(1)), expectCode("ERR_LAST_COPY"));

  const outdated = cache.inspect(1);
  await cache.patch(1, { set: { size: 11 } });
  assert.equal(await cache.evict(outdated), false);
  assert.equal(await cache.evict(cache.inspect(1)), true);
  const stub = cache.inspect(1);
  assert.deepEqual(
    [stub.state, stub.value, stub.stubFields],
    ["stub", undefined, { name: "notes" }],
  );
  assert.equal(await cache.fill(stub, FILE), true);
  assert.deepEqual(cache.get(1), FILE);
});

testEachEngine("a cache over its budget evicts by itself", async (fixture) => {
  const cache = fixture
    .open({ tables: { cache: { cache: true, budgetBytes: 20_000 } } })
    .table("cache");
  await Promise.all(
    Array.from({ length: 20 }, (_, key) => cache.put(key, { text: "x".repeat(5000) })),
  );
  await waitUntil(
    () => cache.getRange().filter(({ state }) => state === "live").asArray.length <= 4,
  );
});
