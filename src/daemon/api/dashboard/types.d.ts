// The parts of the API's answers that the page uses; /openapi.json has them whole. Only the type
// checker reads this file.

type Latency = { p50_seconds: number; p99_seconds: number } | null;
type Recent = Record<`${"accepted" | "rejected" | "ended" | "failed"}_per_second`, number> & {
  wait: Latency;
  run: Latency;
};
type Setbacks = Record<"rejected" | "failed" | "dropped" | "expired" | "retried", number>;
type Load = Record<"running" | "queued" | "scheduled" | "blocked", number>;

export type Point = { at: string; limit: number; running: number; queued: number; recent: Recent };
export type Hold = { reason: string; remaining_seconds: number | null };
export type Key = Load & { key: string; waits_for: string | null; hold: Hold | null };

export type Machine = {
  name: string;
  this: boolean;
  workers: number;
  share: number | null;
  running: number;
  held: boolean;
  silent_seconds: number | null;
};
type Shared = {
  connected: boolean;
  backlog: number;
  error?: string | null;
  total_workers?: number | null;
  total_rate?: number | null;
  machines?: Machine[];
  differences?: string[];
};

export type Pool = Load & {
  name: string;
  handler: string;
  gate: string | null;
  generation: number;
  workers: number;
  limit: number;
  limited_by: { owner: string; reason: string | null } | null;
  adaptive: { reason: string; moved_seconds_ago: number | null } | null;
  queue: number;
  queued_at_gate: number;
  caller_running: number;
  paused: boolean;
  removed: boolean;
  hold: Hold | null;
  advice: string[];
  recent: Recent;
  setbacks: Setbacks;
  totals: Setbacks & Record<"succeeded" | "cancelled", number>;
  keys: Key[];
  held_keys: Key[];
  key_count: number;
  held_key_count: number;
  shared: Shared | null;
  callbacks: { undelivered: number; given_up: number; failing: Record<string, string> };
  old_generations: { generation: number; running: number; oldest_seconds: number }[];
};

export type Reload = {
  at: string;
  trigger: string;
  error: string | null;
  changes: { pool: string | null; summary: string }[];
};

export type Status = {
  version: string;
  started_at: string;
  stopping: boolean;
  journal_error: string | null;
  journal_loss: string | null;
  hidden_backlogs?: string[];
  backlog_bytes: number;
  backlog_size: number;
  log_lines_dropped: number;
  config: { path: string; error: string | null; reloads: Reload[]; pending: string[]; warnings: string[] };
  pools: Record<string, Pool>;
  orphaned: { pool: string; tasks: number }[];
};

export type Task = {
  id: string;
  pool: string;
  state: string;
  attempts: number;
  error: string | null;
  stderr?: string;
  input?: string;
  labels?: string[];
  key?: string;
  class?: string;
  unique?: string;
  callback?: string;
  output_cut?: boolean;
  progress?: { fraction?: number; message?: string };
  accepted_at: string;
  due_at?: string;
  started_at: string | null;
  ended_at: string | null;
};

export type Count = { total: number; states: Record<string, number>; exact: boolean };
export type Page = { tasks: Task[]; next: string | null; partial?: true; count: Count; counted_at: string; counted_since?: string };
export type Chunk = { attempt: number; text: string; skipped: number };
