// Prints the jobs a second that BullMQ adds and completes: run.mjs SOCKET ADDERS BULK JOBS
import process from "node:process";
import { Queue, Worker } from "bullmq";

const [path, ...numbers] = process.argv.slice(2);
const [adders, bulk, jobs] = numbers.map(Number);
const connection = { path };
const job = { name: "job", data: "x".repeat(200) };

const queue = new Queue("bench", { connection });
// With 4, as the others have, it would wait on a sync for every few jobs.
const worker = new Worker("bench", async () => {}, { connection, concurrency: 64 });
await Promise.all([queue.waitUntilReady(), worker.waitUntilReady()]);

let completed = 0;
/** @type {Promise<void>} */
const allCompleted = new Promise((resolve) => {
  worker.on("completed", () => ++completed === jobs && resolve());
});

/** @returns {Promise<void>} */
async function add() {
  for (let sent = 0; sent < jobs / adders; sent += bulk) {
    await (bulk === 1 ? queue.add(job.name, job.data) : queue.addBulk(Array(bulk).fill(job)));
  }
}

const began = performance.now();
await Promise.all([allCompleted, ...Array.from({ length: adders }, add)]);
process.stdout.write(`${(jobs * 1000) / (performance.now() - began)}\n`);
await Promise.all([worker.close(), queue.close()]);
