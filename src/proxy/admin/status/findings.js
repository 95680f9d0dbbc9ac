
// What an operator should know first. A finding is [key, severity, headline, ...detail].

const REASONS = {
  room: "KV room",
  prefill: "other prefills",
  queue: "the request limit",
  worker: "a worker",
};
const STAGES = {
  upload: "while uploading",
  queue: "while queued",
  hold: "while held",
  worker: "before a worker's first token",
  stream: "in mid-stream",
};
const FAILURES = ["worker_error", "unreachable", "timeout"];
const LONG_WAIT_MS = 5000;
/** It is two of the usual intervals between readings of an engine's counters. */
const LONG_SILENCE_S = 10;
const MOST_WORKERS_NAMED = 8;
/** Clients always make a few bad requests, and give up on a few. */
const NOTABLE_SHARE = 0.1;
const GRAVE_SHARE = 0.5;
const GRAVEST_FIRST = ["bad", "warn", "good"];

const isFaulty = (worker) => ["down", "ejected", "on_trial"].includes(worker.state);
const rankOf = (worker) => (Number.isInteger(worker.rank) ? ` rank ${worker.rank}` : "");
const isSilent = (worker) => worker.silent_s >= LONG_SILENCE_S;

function severityOf(worker) {
  if (isFaulty(worker) || isSilent(worker)) return "bad";
  return worker.state !== "serving" || troubleOf(worker) ? "warn" : "good";
}

function troubleOf(worker) {
  const silence = `nothing generated for ${duration(worker.silent_s * 1000)} with requests running, so it may be frozen`;
  const failures = `${counted(worker.failures_last_minute, "failure")} in the last minute`;
  return [worker.trouble, isSilent(worker) && silence, worker.failures_last_minute > 0 && failures].filter(Boolean).join("; ");
}

function troubledFirst(workers) {
  const rank = (worker) => GRAVEST_FIRST.indexOf(severityOf(worker));
  return workers.toSorted((one, other) => rank(one) - rank(other));
}

function* aboutWorkers({ workers }) {
  const troubled = troubledFirst(workers).filter((worker) => severityOf(worker) !== "good");
  const line = (worker) => keyed(worker.id, element("div", "", copyable(worker.url), rankOf(worker), ` is ${spaced(worker.state)}`, troubleOf(worker) && `: ${troubleOf(worker)}`));
  const lines = troubled.slice(0, MOST_WORKERS_NAMED).map(line);
  if (troubled.length > lines.length) lines.push(element("div", "", `${troubled.length - lines.length} more are at the top of the list of workers.`));
  if (!workers.some((worker) => worker.state === "serving")) {
    yield ["workers", "bad", "No worker is serving.", ...lines];
  } else if (troubled.length > 0) {
    const headline = `${troubled.length} of ${counted(workers.length, "worker")} ${troubled.length === 1 ? "needs" : "need"} attention.`;
    yield ["workers", severityOf(troubled[0]), headline, ...lines];
  }
}

function* aboutOutcomes({ outcomes_last_minute: outcomes, problems_last_minute: problems }) {
  const ended = sum(Object.values(outcomes));
  const withStatus = ({ status, cause, outcome }) => `${status === null ? "with no status" : `with status ${status}`} (${spaced(cause ?? outcome)})`;
  // Each kind has its outcomes, its words, and the shares at which it is notable and grave.
  const kinds = [
    [FAILURES, "failed", withStatus, 0, 0],
    [["refused"], "got an error from the router", withStatus, 0, GRAVE_SHARE],
    [["client_error"], "got a client error from a worker", ({ status }) => `with status ${status}`, NOTABLE_SHARE, GRAVE_SHARE],
    [["abandoned"], "lost their client", ({ cause }) => STAGES[cause], NOTABLE_SHARE, GRAVE_SHARE],
  ];
  for (const [ofKind, what, describe, notable, grave] of kinds) {
    const rows = problems.filter((problem) => ofKind.includes(problem.outcome));
    const count = sum(rows.map((row) => row.requests));
    if (count === 0 || count < notable * ended) continue;
    const lacksKey = rows.some((row) => row.outcome === "client_error" && [401, 403].includes(row.status));
    yield [what, count >= grave * ended ? "bad" : "warn", `${count} of ${counted(Math.max(count, ended), "request")} ${what} in the last minute.`,
      `${rows.slice(0, 4).map((row) => `${row.requests} ${describe(row)}`).join(", ")}.${lacksKey ? " The workers may want another --api-key." : ""}`];
  }
}

function* aboutWaits(status) {
  const { waiting_requests: waiting, longest_waiting: [longest] } = status;
  const fullness = share(status.working_set_tokens, status.kv_tokens);
  const longestWait = longest ? ` The longest wait is ${duration(longest.waited_ms)}.` : "";
  if (waiting.room > 0) {
    const idle = status.running_requests === 0 ? " Nothing is running, since the room is kept for sessions that are between turns." : "";
    yield ["room", "warn", "Sessions don't fit in the KV pools.",
      `${counted(waiting.room, "request")} held until a worker has room.${longestWait}${idle} More workers or larger pools would help.`];
  } else if (fullness > 1) {
    yield ["room", "warn", `The working set is ${fullness.toFixed(1)} times the KV pools.`, "Sessions that return may have to be prefilled again."];
  }
  if (waiting.queue > 0) {
    yield ["queue", "warn", "The router is at --max-concurrent-requests.", `${counted(waiting.queue, "request")} queued.`];
  }
  if (waiting.room === 0 && longest?.waited_ms > LONG_WAIT_MS && longest.waits_for !== "queue") {
    yield ["wait", "warn", `Requests are waiting for ${REASONS[longest.waits_for]}.`, longestWait];
  }
}

function findings(status) {
  const found = [...aboutWorkers(status), ...aboutOutcomes(status), ...aboutWaits(status)];
  if (status.shutting_down) {
    found.unshift(["shutdown", "bad", "The router is shutting down.", `New requests get status 503. It waits for ${counted(status.running_requests, "request")} to end.`]);
  }
  const isIdle = status.running_requests + sum(Object.values(status.waiting_requests)) + sum(Object.values(status.outcomes_last_minute)) === 0;
  if (found.length === 0) found.push(["calm", "good", isIdle ? "Idle." : "All is well.", `${counted(status.workers.length, "worker")} serving.`]);
  return found.sort(([, one], [, other]) => GRAVEST_FIRST.indexOf(one) - GRAVEST_FIRST.indexOf(other));
}
