// The Node client, against the daemon. The `hotpool` on PATH is the one under test.
import assert from "node:assert/strict";
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import net from "node:net";
import os from "node:os";
import path from "node:path";
import process from "node:process";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import * as hotpool from "hotpool";

const POOLS = `
pools.cat = { workers = 4, command = ["cat"], classes = { default = 1, urgent = 2 } }
pools.sh = { workers = 1, command = ["sh"], max_output = 8 }
pools.paused = { workers = 0, queue = 5000, command = ["cat"] }
pools.tiny = { workers = 0, queue = 2, when_full = "reject", max_payload = 100, command = ["cat"] }
`;

async function until(condition) {
  const deadline = Date.now() + 30_000;
  while (!condition()) {
    assert(Date.now() < deadline, "the condition never held");
    await sleep(5);
  }
}

async function serve(t, service = "") {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), "hotpool-"));
  const config = path.join(folder, "pool.toml");
  fs.writeFileSync(config, `${POOLS}[service]\n${service}`);
  let child;
  const daemon = {
    folder,
    config,
    client: new hotpool.Client({ config }),
    cli: (...args) => execFileSync("hotpool", ["-c", config, ...args], { encoding: "utf8" }).trim(),
    async start() {
      child = spawn("hotpool", ["serve", "-c", config], { stdio: "ignore" });
      await until(() => spawnSync("hotpool", ["-c", config, "status"]).status === 0);
    },
    signal: (signal) => child.kill(signal),
    async stop(signal) {
      if (child.kill(signal)) await once(child, "exit");
    },
  };
  t.after(() => daemon.stop("SIGTERM").then(() => fs.rmSync(folder, { recursive: true })));
  await daemon.start();
  return daemon;
}

const numbers = (length) => Array.from({ length }, (_, n) => n);
const listed = async (client, { pool, ...filter } = {}) =>
  (await client.list(pool, { ...filter, limit: Infinity })).map((task) => task.id).reverse();

test("text and bytes go as they are, and other values as JSON", async (t) => {
  const { client } = await serve(t);
  const payloads = ["é\u2028\n", new Uint8Array([255, 0]), "", { a: [1] }, "x".repeat(1 << 20)];
  const expected = payloads.with(3, '{"a":[1]}').map((each) => Buffer.from(each));
  const singly = await Promise.all(payloads.map((each) => client.submit("cat", each)));
  assert.deepEqual(await Promise.all(singly.map((id) => client.output(id))), expected);
  assert.deepEqual(await client.outputs(await client.submitMany("cat", payloads)), expected);
  assert.deepEqual(await client.result(await client.submit("cat", "123", { function: "f" })), {
    function: "f",
    input: "123",
  });
});

test("tasks are found, cancelled and retried by a filter", async (t) => {
  const { client } = await serve(t);
  const first = await client.submit("paused", "old", { labels: ["a&b", "é"], unique: "u" });
  assert.equal(await client.submit("paused", Buffer.from([255]), { unique: "u" }), first);
  const ids = [first, ...(await client.submitMany("paused", ["x", "y"], { labels: ["a&b"] }))];
  await client.submit("paused", "other");
  assert.deepEqual(await client.payload(first), Buffer.from([255]));
  assert.deepEqual(await listed(client, { label: "é", since: 3_600_000 }), [first]);
  assert.equal(await client.count(null, { until: new Date(Date.now() - 3_600_000) }), 0);
  await assert.rejects(client.cancelAll("paused", { label: undefined }), TypeError);
  await assert.rejects(client.cancelAll("paused", { lable: "a&b" }), TypeError);
  assert.equal(await client.cancelAll("paused", { label: "a&b" }), 3);
  assert.deepEqual(await client.retryAll("paused", { state: ["cancelled", "failed"] }), ids);
  assert.equal(await client.count("paused", { state: "queued" }), 4);
  for (const call of ["list", "count", "cancelAll", "retryAll"]) {
    await assert.rejects(client[call]({ pool: "paused" }), /expected a pool's name/);
  }
});

test("what JSON would change is refused before anything is sent", async (t) => {
  const { client } = await serve(t);
  for (const bad of [NaN, new Map(), [Buffer.from("a")], { a: Promise.resolve() }, 1n]) {
    await assert.rejects(client.submitMany("paused", [1, bad]), TypeError);
  }
  await assert.rejects(client.submitMany("paused", "abc"), TypeError);
  await assert.rejects(client.submit("paused", 1, { traceparent: "a\r\nb: c" }), TypeError);
  assert.deepEqual(await client.list(), []);
});

test("options reach the daemon, alone and in a batch", async (t) => {
  const { client } = await serve(t);
  const options = { key: "a&b=é", class: "urgent", delay: 3_600_000, callback: undefined };
  const ids = [await client.submit("cat", 1, options)];
  for (const id of ids.concat(await client.submitMany("cat", [1], options))) {
    const task = await client.get(id);
    assert.deepEqual([task.key, task.class, task.state], ["a&b=é", "urgent", "scheduled"]);
    assert.equal((await client.cancel(id)).state, "cancelled");
  }
  const idempotencyKey = 'é😀 "\r\n';
  const each = (key) => ({ key });
  const [, id] = await client.submitMany("paused", ["a", "b"], { idempotencyKey, each });
  assert.equal(await client.submit("paused", "b", { idempotencyKey: `${idempotencyKey}:2` }), id);
  assert.equal((await client.get(id)).key, "b");
});

test("each refusal has its type", async (t) => {
  const { client } = await serve(t);
  await assert.rejects(client.submitMany("tiny", ["a", "b".repeat(101), "c"]), (error) => {
    assert(error instanceof hotpool.PartlySubmitted);
    return error.results.map((each) => each.code).join() === ",too_large,";
  });
  for (const [name, code, call] of [
    ["NotFound", "unknown_pool", () => client.submit("no/such")],
    ["NotFound", "unknown_pool", () => client.submitMany("none", [1])],
    ["NotFound", "unknown_task", () => client.result("no such")],
    ["PoolFull", "full", () => client.submit("tiny")],
    ["Refused", "too_large", () => client.submit("tiny", Buffer.alloc(20 << 20))],
  ]) {
    await assert.rejects(call, { name, code });
  }
});

test("submitMany gives the ids of payloads behind a full key", async (t) => {
  const { client, cli } = await serve(t);
  cli("set", "tiny.queue_per_key", "1");
  const options = { each: (key) => ({ key }), submitTimeout: 0 };
  await assert.rejects(client.submitMany("tiny", ["a", "a", "b"], options), (error) => {
    return error.results.map((each) => each.code).join() === ",key_full,";
  });
});

test("a result is whole or an error, and a wait that ends leaves the task alone", async (t) => {
  const { client } = await serve(t);
  const ids = await client.submitMany("sh", [
    "echo 7",
    "echo why >&2; exit 3",
    "echo 1234567890",
    "echo no",
  ]);
  await assert.rejects(client.results(ids), hotpool.TaskFailed);
  const stuck = await client.submit("paused");
  const results = await client.results([stuck, ...ids], { timeout: 50, returnErrors: true });
  assert.deepEqual(
    results.map((each) => each.name ?? each),
    ["WaitTimeout", 7, "TaskFailed", "BadOutput", "BadOutput"],
  );
  await assert.rejects(client.wait(stuck, { signal: AbortSignal.timeout(20) }), {
    name: "TimeoutError",
  });
  assert.equal((await client.get(stuck)).state, "queued");
  assert.equal(await client.logs(stuck), "");
  assert.equal(await client.logs(ids[1]), "why\n");
});

test("many tasks keep their order, and wait for room", async (t) => {
  const { client, cli } = await serve(t);
  assert.deepEqual(await client.submitMany("paused", numbers(2500)), await listed(client));
  cli("set", "tiny.workers", "1");
  assert.deepEqual(await client.results(await client.submitMany("tiny", numbers(30))), numbers(30));
});

test("a list or count that leaves out shared pools is an error", async (t) => {
  const server = http.createServer((_, response) => {
    response.setHeader("Content-Type", "application/json");
    response.end(JSON.stringify({ tasks: [], next: null, partial: true, count: { exact: false } }));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${server.address().port}`;
  const client = new hotpool.Client({ url, token: "t" });
  t.after(() => (client.close(), server.close()));
  await assert.rejects(client.list(), { name: "Unavailable", message: /NATS is away/ });
  await assert.rejects(client.count(), { name: "Unavailable", message: /NATS is away/ });
});

test("a submit whose answer is lost makes one task", async (t) => {
  const { client, cli, folder } = await serve(t);
  let losses;
  const relay = net.createServer((near) => {
    const far = net.connect(cli("socket"));
    near.on("close", () => far.destroy()).pipe(far);
    far.on("data", (data) => (losses-- > 0 ? near.destroy() : near.write(data)));
  });
  const socket = path.join(folder, "relay");
  await once(relay.listen(socket), "listening");
  const relayed = new hotpool.Client({ socket });
  t.after(() => (relayed.close(), relay.close()));
  losses = 2;
  const ids = [await relayed.submit("paused")];
  losses = 2;
  ids.push(...(await relayed.submitMany("paused", [1, 2, 3])));
  assert.deepEqual(await listed(client), ids);
});

for (const signal of ["SIGKILL", "SIGTERM"]) {
  test(`submits and waits ride out a restart by ${signal}`, async (t) => {
    const { client, start, stop } = await serve(t);
    const first = await client.submit("paused");
    const waiting = client.wait(first);
    const state = { ids: [], restarted: false };
    const producing = (async () => {
      while (!state.restarted) state.ids.push(await client.submit("paused"));
    })();
    await until(() => state.ids.length > 20);
    await stop(signal);
    await start();
    state.restarted = true;
    await Promise.all([producing, client.cancel(first)]);
    assert.equal((await waiting).state, "cancelled");
    assert.deepEqual(await listed(client, { state: "queued" }), state.ids);
  });
}

test("a daemon that stays away is an error with the key to repeat", async (t) => {
  const { config, stop } = await serve(t);
  await stop("SIGKILL");
  await assert.rejects(new hotpool.Client({ config, patience: 50 }).submit("cat"), {
    name: "Unavailable",
    message: /hotpool\.sock/,
    idempotencyKey: /./,
  });
});

test("the daemon is found as the command line finds it", async (t) => {
  const { folder, config, cli } = await serve(t, `state_dir = "${"long".repeat(30)}"`);
  const script = `import { Client } from "${import.meta.resolve("hotpool")}";
    console.log((await new Client().list()).length)`;
  const run = (cwd, env) =>
    execFileSync("node", ["--input-type=module", "-e", script], {
      cwd,
      env: { ...process.env, ...env },
      encoding: "utf8",
    });
  assert.equal(run(folder), "0\n");
  assert.equal(run("/", { HOTPOOL_CONFIG: config }), "0\n");
  assert.equal(run("/", { HOTPOOL_SOCKET: cli("socket") }), "0\n");
});

test("TCP needs the token", async (t) => {
  const { folder, cli } = await serve(t, 'listen = "127.0.0.1:0"');
  const url = JSON.parse(cli("status", "--json")).listen;
  const client = new hotpool.Client({ url, tokenFile: path.join(folder, ".hotpool/token") });
  assert.equal(await client.result(await client.submit("cat", 1)), 1);
  for (const token of ["wrong", undefined]) {
    await assert.rejects(new hotpool.Client({ url, token }).list(), hotpool.Denied);
  }
});

for (const trusted of ["leaf", "ca"]) {
  test(`a submitter that trusts the ${trusted} works over TLS through a rotation`, async (t) => {
    const { folder, config, cli, client: owner } = await serve(t, 'listen = "127.0.0.1:0"');
    const make = (name, how = "") => {
      const request = `req -x509 -newkey ed25519 -nodes -keyout ${name}.key -out ${name}.pem`;
      const args = `${request} -subj /CN=${name} -addext subjectAltName=IP:127.0.0.1${how}`;
      execFileSync("openssl", args.split(" "), { cwd: folder, stdio: "ignore" });
      return path.join(folder, `${name}.pem`);
    };
    const signed = " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    const files = { ca: make("ca"), leaf: make("leaf", trusted === "ca" ? signed : "") };
    const tokenFile = path.join(folder, "shop.token");
    fs.writeFileSync(tokenFile, "the-first-secret-of-shop");
    const tls = "tls = { cert_file = 'leaf.pem', key_file = 'leaf.key' }";
    const shop = "secret.file = 'shop.token'\nallow = ['submit']\npools = ['cat']";
    fs.appendFileSync(config, `\n${tls}\n[tokens.shop]\n${shop}\n`);
    cli("reload");
    const url = `https://${JSON.parse(cli("status", "--json")).listen}`;
    const client = new hotpool.Client({ url, tokenFile, caFile: files[trusted] });
    const payloads = [1, ["x".repeat(500_000)]];
    const ids = await client.submitMany("cat", payloads);

    fs.writeFileSync(tokenFile, "the-second-secret-of-shop");
    cli("reload");
    assert.deepEqual(await client.results(ids), payloads);
    await assert.rejects(client.get(await owner.submit("cat", 0)), /no task/);
    assert.equal((await client.list()).length, 2);
    await assert.rejects(client.submit("sh", "true"), hotpool.Denied);
    const wary = new hotpool.Client({ url, tokenFile, caFile: make("other"), patience: 0 });
    await assert.rejects(wary.list(), /certificate.*HOTPOOL_CA_FILE/);
    assert.throws(() => new hotpool.Client({ url, caFile: tokenFile }), /no PEM certificate/);
  });
}

test("a crowd of promises stays within the daemon's connections", async (t) => {
  const { config, cli } = await serve(t, "max_connections = 256");
  const client = new hotpool.Client({ config, patience: 0 });
  const ids = await Promise.all(numbers(400).map((n) => client.submit("paused", n)));
  const results = Promise.all(ids.map((id) => client.result(id)));
  await client.get(ids[0]);
  cli("set", "paused.workers", "4");
  assert.deepEqual(await results, numbers(400));
});

test("a wait on a frozen daemon ends near its timeout", { timeout: 30_000 }, async (t) => {
  const { config, signal } = await serve(t);
  const client = new hotpool.Client({ config, patience: 40_000 });
  const id = await client.submit("paused");
  signal("SIGSTOP");
  const waiting = client.result(id, { timeout: 50 }).finally(() => signal("SIGCONT"));
  await assert.rejects(waiting, { name: "Unavailable", message: /no answer in 10\d\d ms/ });
});

test("a wrong option or a size that base64 explains is named", async (t) => {
  const { client } = await serve(t);
  const id = await client.submit("cat", 1);
  for (const [message, call] of [
    [/must be an object/, () => client.result(id, 100)],
    [/must be an object/, () => client.submitMany("cat", [1], "f")],
    [/must be an object/, async () => new hotpool.Client("http://127.0.0.1:1")],
    [/no option timout/, () => client.wait(id, { timout: 10 })],
    [/milliseconds/, () => client.wait(id, { timeout: "5s" })],
    [/write idempotencyKey/, () => client.submit("cat", 1, { idempotency_key: "k" })],
    [/write idempotencyKey/, () => client.submitMany("cat", [1, 2], { idempotency_key: "k" })],
    [/base64/, () => client.submit("tiny", Buffer.alloc(90), { function: "f" })],
    [/base64/, () => client.submitMany("tiny", [Buffer.alloc(90)], { function: "f" })],
  ]) {
    await assert.rejects(call, { message });
  }
});

test("a value that only looks like a call is marked as data", async (t) => {
  const { client } = await serve(t);
  const output = await client.output(await client.submit("cat", { function: "f" }));
  assert.equal(String(output), ' {"function":"f"}');
});
