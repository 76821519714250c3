// Fetches many URLs at once from one process: hotpool submit fetch --lines --wait <urls.txt
import { FinalError, RetryAfter, Worker } from "hotpool";

const worker = new Worker();

worker.default(async (/** @type {string} */ url, task) => {
  const response = await fetch(url, { signal: task.signal });
  const body = await response.arrayBuffer();
  if (response.status === 429) throw new RetryAfter("5s", "the server asks for fewer calls");
  if (response.status >= 500) throw new Error(`the server answered ${response.status}`);
  if (!response.ok) throw new FinalError(`the server answered ${response.status}`);
  return body;
});

await worker.run();
