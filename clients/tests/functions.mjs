// The worker under test. functions.py has the same functions.
import { execSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

import { Client, FinalError, RetryAfter, Worker } from "hotpool";

process.stdout.write("loading");
const [worker, client] = [new Worker(), new Client()];

worker.default((payload) => (typeof payload === "string" ? payload.toUpperCase() : payload));
worker.function("echo", (value) => value);
worker.function("describe", (_, { id, attempt, key }) => ({ id, attempt, key, pid: process.pid }));

worker.function("noisy", (value) => {
  process.stdout.write('{"id":');
  fs.writeSync(1, "straight to descriptor 1");
  execSync("cat; echo from a child", { stdio: "inherit" });
  return value + fs.readFileSync(0, "utf8");
});

worker.function("fail", (how) => {
  throw {
    plain: new Error("no good"),
    final: new FinalError("no good"),
    later: new RetryAfter(60_500, "no good"),
    odd: "no good",
    huge: new Error("no good \udc80".repeat(1_000_000)),
  }[how];
});

worker.function("unsendable", (what) => {
  return {
    nan: [NaN],
    set: new Set([1]),
    bytes: { inner: Buffer.from("x") },
    code: untilFile,
    lazy: [].values(),
  }[what];
});

async function untilFile(path, task) {
  task.log("waiting for", path);
  task.progress(0.4, "waiting");
  try {
    while (!fs.existsSync(path)) await sleep(5, null, { signal: task.signal });
  } finally {
    fs.writeFileSync(`${path}.cleaned`, "");
  }
  return process.pid;
}
worker.function("until_file", untilFile);

worker.function("follow_up", async (path, task) => {
  await untilFile(path, task);
  return client.submit("w", "next", { function: "echo", idempotencyKey: task.id });
});

worker.batch("triple", { size: 3, wait: 3_600_000 }, (values) =>
  values.map((value) => (value === "bad" ? new Error("no good") : [value, values.length])),
);

worker.batch("prompt", { size: 100 }, async (values, tasks) =>
  values.includes("short") ? [] : tasks.map((task) => task.id),
);

worker.function("forever", async (path, task) => {
  task.progress(0);
  await once(task.signal, "abort");
  fs.writeFileSync(`${path}.cleaned`, "");
});

worker.function("pause", (what) => {
  throw new RetryAfter({ none: null, nan: NaN, inf: Infinity }[what]);
});

worker.function("unreadable", () => {
  throw Object.defineProperty(new FinalError(), "message", { get: () => JSON.parse("") });
});

// It never yields, so it cannot even hear of a cancel.
worker.batch("gated", { size: 2, wait: 3_600_000 }, (paths, tasks) => {
  tasks[0].progress(0);
  while (!paths.every((path) => fs.existsSync(path))) execSync("sleep 0.01");
  return paths.map(() => process.pid);
});

worker.function("slow_to_clean_async", async (path, task) => {
  task.progress(0);
  await once(task.signal, "abort");
  await sleep(1500);
  fs.writeFileSync(`${path}.cleaned`, "");
});

await worker.run();
