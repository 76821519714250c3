// With no arguments, a worker. With BULK JOBS, prints the jobs a second that it submits and sees end.
import process from "node:process";
import { Client, Worker } from "hotpool";

const [bulk, jobs] = process.argv.slice(2).map(Number);
if (bulk) {
  const [client, payload, options] = [new Client(), "x".repeat(200), { function: "job" }];
  await client.result(await client.submit("node", payload, options));
  const began = performance.now();
  const ids = [];
  while (ids.length < jobs) {
    if (bulk === 1) ids.push(await client.submit("node", payload, options));
    else ids.push(...(await client.submitMany("node", Array(bulk).fill(payload), options)));
  }
  // Tasks start in order, so these are the last to end.
  await client.results(ids.slice(-64));
  const rate = (ids.length * 1000) / (performance.now() - began);
  await client.results(ids);
  process.stdout.write(`${rate}\n`);
} else {
  await new Worker().function("job", async () => {}).run();
}
