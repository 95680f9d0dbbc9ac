"use strict";
// Everything from the router goes in as text nodes, never as markup: clients choose some of it.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const CHART_SECONDS = 300;
const MOST_WORKERS_SHOWN = 200;
const LONG_WAIT_MS = 5000;
const REASONS = {
  room: "KV room",
  prefill: "other prefills",
  queue: "the request limit",
  worker: "a worker",
};
const PARTS = { hold: "hold", prefill: "prefill", decode: "decode", unsplit: "on the worker" };
const CAUSES = {
  appended: "What turns added",
  new: "New conversations",
  evicted: "Evicted between turns",
  moved: "Moved to another worker",
  system_changed: "A changed system prompt",
  tools_changed: "Changed tools",
  history_changed: "A changed history",
};
const FAILURES = ["worker_error", "unreachable", "timeout"];

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const percent = (ratio) => (ratio === null ? "–" : `${Math.round(ratio * 100)}%`);
const share = (part, whole) => (whole > 0 ? part / whole : null);
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 120e3) return `${(ms / 1000).toFixed(ms < 10e3 ? 1 : 0)} s`;
  return ms < 7200e3 ? `${(ms / 60e3).toFixed(1)} min` : `${(ms / 3600e3).toFixed(1)} h`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

const small = (text, className = "") => (text ? element("small", className, text) : null);
const name = (text) => Object.assign(element("span", "name", text), { title: text });

/** A line that ends at the right edge. `limit` is marked, and is always within the scale. */
function chart(values, step, { least = 1, limit = null } = {}) {
  const svgElement = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
    return made;
  };
  const top = Math.max(least, ...values);
  const x = (index) => CHART_SECONDS - (values.length - 1 - index) * step;
  const y = (value) => (1 - value / top) * 100;
  const point = (value, index) => {
    if (value === null || x(index) < 0) return "";
    const follows = index > 0 && values[index - 1] !== null && x(index - 1) >= 0;
    return `${follows ? "L" : "M"}${x(index)} ${y(value)}h0`;
  };
  const level = (value, kind) => svgElement("path", { d: `M0 ${y(value)}H${CHART_SECONDS}`, class: kind });
  const svg = svgElement("svg", { viewBox: `0 0 ${CHART_SECONDS} 100`, preserveAspectRatio: "none", "aria-hidden": true });
  svg.append(level(0, "axis"), svgElement("path", { d: values.map(point).join("") }));
  if (limit !== null) svg.append(level(limit, "limit"));
  return svg;
}

/** `columns` gives, for each heading, what a row's cell holds. */
function fill(table, columns, rows, whenEmpty) {
  const cell = (row) => ([heading, content]) => {
    const made = element("td", "", ...[content(row)].flat());
    made.dataset.heading = heading;
    return made;
  };
  if (rows.length === 0) {
    table.replaceChildren(element("tbody", "", element("tr", "", element("td", "empty", whenEmpty))));
    return;
  }
  const headings = Object.keys(columns).map((heading) => element("th", "", heading));
  const body = rows.map((row) => element("tr", "", ...Object.entries(columns).map(cell(row))));
  table.replaceChildren(element("thead", "", element("tr", "", ...headings)), element("tbody", "", ...body));
}

/** What an operator should know first, as [severity, headline, detail], the gravest first. */
function findings(status) {
  const { workers, waiting_requests: waiting, outcomes_last_minute: outcomes } = status;
  const found = [];
  const out = workers.filter((worker) => worker.state !== "serving");
  const some = (list, describe) => list.slice(0, 3).map(describe).join("; ") + (list.length > 3 ? "; and more." : ".");
  if (out.length === workers.length) {
    found.push(["bad", "No worker is serving.", ""]);
  } else if (out.length > 0) {
    const headline = `${out.length} of ${counted(workers.length, "worker")} ${out.length === 1 ? "is" : "are"} not serving.`;
    found.push([out.some(isFaulty) ? "bad" : "warn", headline, some(out, (one) => `Worker ${one.index} is ${one.state}`)]);
  }
  const failed = sum(FAILURES.map((outcome) => outcomes[outcome]));
  const failing = workers.filter((worker) => worker.failures_last_minute > 0);
  if (failed > 0 || failing.length > 0) {
    const headline = failed > 0 ? `${counted(failed, "request")} failed in the last minute.` : "Some requests had to be retried.";
    const blamed = some(failing, (one) => `Worker ${one.index} failed ${counted(one.failures_last_minute, "attempt")}`);
    found.push([failed > 0 ? "bad" : "warn", headline, failing.length > 0 ? blamed : ""]);
  }
  const fullness = share(status.working_set_tokens, status.kv_tokens);
  const longest = status.longest_waiting[0];
  const longestWait = longest ? ` The longest wait is ${duration(longest.waited_ms)}.` : "";
  if (waiting.room > 0) {
    found.push(["warn", "Sessions don't fit in the KV pools.", `${counted(waiting.room, "request")} held until a worker has room.${longestWait} More workers or larger pools would help.`]);
  } else if (fullness > 1) {
    found.push(["warn", `The working set is ${fullness.toFixed(1)} times the KV pools.`, "Sessions that return may have to be prefilled again."]);
  }
  if (waiting.queue > 0) {
    found.push(["warn", "The router is at --max-concurrent-requests.", `${counted(waiting.queue, "request")} queued.`]);
  }
  if (waiting.room === 0 && longest?.waited_ms > LONG_WAIT_MS && longest.waits_for !== "queue") {
    found.push(["warn", `Requests are waiting for ${REASONS[longest.waits_for]}.`, longestWait]);
  }
  if (outcomes.refused > 0) {
    found.push(["warn", `The router refused ${counted(outcomes.refused, "request")} in the last minute.`, "The access log and warmlane_refusals_total give the causes."]);
  }
  const isIdle = status.running_requests + sum(Object.values(outcomes)) === 0;
  const calm = ["good", isIdle ? "Idle." : "All is well.", `${counted(workers.length, "worker")} serving.`];
  return found.length > 0 ? found : [calm];
}

function isFaulty(worker) {
  return ["down", "ejected", "on_trial"].includes(worker.state);
}

function tiles(status) {
  const { history, history_step_s: step, waiting_requests: waiting, outcomes_last_minute: outcomes } = status;
  const tile = (title, value, detail, line, className = "") =>
    element("div", `tile ${className}`, small(title), element("strong", "", String(value)), small(detail), line);
  const listed = (counts, describe) => Object.entries(counts).filter(([, count]) => count > 0).map(describe).join(", ");
  const fullness = share(status.working_set_tokens, status.kv_tokens);
  const waitingInAll = sum(Object.values(waiting));
  return [
    tile("Running", status.running_requests, "requests on workers", chart(history.requests, step)),
    tile("Waiting", waitingInAll, listed(waiting, ([reason, count]) => `${count} for ${REASONS[reason]}`) || "in the router",
      chart(history.waiting, step), waiting.room + waiting.queue > 0 ? "warn" : ""),
    tile("Working set", percent(fullness), `${compact(status.working_set_tokens)} of ${compact(status.kv_tokens)} KV tokens`,
      chart(history.working_set_ratio, step, { limit: 1 }), fullness > 1 ? "warn" : ""),
    tile("Cache hit rate", percent(status.hit_rate), "over the last minute", chart(history.hit_rate, step)),
    tile("Ended in the last minute", sum(Object.values(outcomes)),
      listed(outcomes, ([outcome, count]) => `${count} ${outcome.replace("_", " ")}`) || "requests", null),
  ];
}

function workerColumns({ workers, history_step_s: step }) {
  const figure = (worker, text, key, options, className = "") =>
    element("div", `figure ${className}`, element("span", "", text), worker.history && chart(worker.history[key], step, options));
  // All workers share one scale, so that an uneven load shows.
  const busiest = Math.max(1, ...workers.flatMap((worker) => worker.history?.requests ?? []));
  const stateClass = (worker) => (worker.state === "serving" ? "good" : isFaulty(worker) ? "bad" : "warn");
  const failures = (worker) => worker.failures_last_minute > 0 && `${counted(worker.failures_last_minute, "failure")} in the last minute`;
  return {
    Worker: (worker) => [name(`${worker.index} · ${worker.url}`), worker.models && element("small", "", name(worker.models.join(", ")))],
    State: (worker) => [element("b", stateClass(worker), worker.state), small(worker.trouble || failures(worker), "trouble")],
    Running: (worker) => figure(worker, String(worker.in_flight_requests), "requests", { least: busiest }),
    "Prefill backlog": (worker) => `${compact(worker.pending_prefill_tokens)} tokens`,
    "Cache hit rate": (worker) => figure(worker, percent(worker.hit_rate), "hit_rate"),
    "Working set / KV pool": (worker) => {
      const fullness = share(worker.working_set_tokens, worker.kv_tokens);
      return [figure(worker, percent(fullness), "working_set_ratio", { limit: 1 }, fullness > 1 ? "warn" : ""),
        small(`${compact(worker.working_set_tokens)} of ${compact(worker.kv_tokens)}`)];
    },
    "GPU use": (worker) => (worker.gpu_utilization_ratio === null ? "–" : figure(worker, percent(worker.gpu_utilization_ratio), "gpu_utilization_ratio")),
  };
}

/** The causes that have taken any time, the costliest first, each with its share of it. */
function prefillRows({ prefill_by_cause: byCause }) {
  const rows = Object.entries(byCause).map(([cause, figures]) => ({ cause, ...figures })).filter((row) => row.tokens > 0);
  const seconds = sum(rows.map((row) => row.seconds));
  return rows.map((row) => ({ ...row, share: share(row.seconds, seconds) })).sort((one, other) => other.seconds - one.seconds);
}

const PREFILL_COLUMNS = {
  Cause: (row) => CAUSES[row.cause],
  Tokens: (row) => compact(row.tokens),
  Time: (row) => duration(row.seconds * 1000),
  "Share of the time": (row) => element("b", "", percent(row.share)),
};

const WAITING_COLUMNS = {
  Request: (request) => name(request.request_id),
  Prompt: (request) => `${compact(request.estimated_prompt_tokens)} tokens`,
  "Waits for": (request) => REASONS[request.waits_for],
  Waited: (request) => element("b", "", duration(request.waited_ms)),
};

/** A reply that isn't streamed shows no first token, so its time on the worker can't be split. */
function split({ dispatched_ms: dispatched, ttft_ms: ttft, e2e_ms: e2e, streamed }) {
  if (dispatched === null) return { hold: e2e };
  if (ttft === null) return { hold: dispatched, [streamed ? "prefill" : "unsplit"]: e2e - dispatched };
  return { hold: dispatched, prefill: ttft - dispatched, decode: e2e - ttft };
}

function slowestColumns([slowest]) {
  const bar = (request) => {
    const parts = Object.entries(split(request));
    const piece = ([part, ms]) => {
      const made = element("span", part);
      made.style.width = `${(100 * ms) / slowest.e2e_ms}%`;
      return made;
    };
    const reason = request.waited_for ? ` for ${REASONS[request.waited_for]}` : "";
    const words = parts.map(([part, ms]) => `${PARTS[part]} ${duration(ms)}${part === "hold" ? reason : ""}`);
    return [element("div", "bar", ...parts.map(piece)), small(words.join(" · "))];
  };
  const cached = ({ cached_tokens: hit, prompt_tokens: all, predicted_cached_tokens: expected, estimated_prompt_tokens: estimate }) => {
    if (hit !== null && all) return `${percent(hit / all)} cached`;
    return expected !== null && estimate ? `≈${percent(expected / estimate)} cached` : "";
  };
  return {
    Request: (request) => [name(request.request_id), request.outcome === "ok" ? null : small(request.outcome.replace("_", " "), "bad")],
    Worker: (request) => [String(request.worker ?? "–"), small(request.attempts > 1 ? `${request.attempts} attempts` : request.moved && "moved")],
    Prompt: (request) => [`${compact(request.prompt_tokens ?? request.estimated_prompt_tokens ?? 0)} tokens`, small(cached(request)), small(request.miss_cause?.replace("_", " "))],
    Total: (request) => element("b", "", duration(request.e2e_ms)),
    "Where the time went": bar,
  };
}

function show(status) {
  byId("about").textContent = `${status.policy} · version ${status.version} · up ${duration(status.uptime_s * 1000)}`;
  const finding = ([severity, headline, detail]) => element("li", severity, element("b", "", headline), " ", element("span", "", detail));
  byId("findings").replaceChildren(...findings(status).map(finding));
  byId("tiles").replaceChildren(...tiles(status));
  // In a fleet too large to list, those that aren't serving must not be the ones left out.
  const isLarge = status.workers.length > MOST_WORKERS_SHOWN;
  const byTrouble = (one, other) => (isLarge ? (one.state === "serving") - (other.state === "serving") : 0);
  fill(byId("workers"), workerColumns(status), status.workers.toSorted(byTrouble).slice(0, MOST_WORKERS_SHOWN), "There are no workers.");
  if (isLarge) byId("workers").createCaption().append(small(`${MOST_WORKERS_SHOWN} of ${status.workers.length} are shown. /status has them all.`));
  fill(byId("prefill"), PREFILL_COLUMNS, prefillRows(status), "Nothing has been prefilled.");
  fill(byId("waiting"), WAITING_COLUMNS, status.longest_waiting, "Nothing is waiting.");
  fill(byId("slowest"), slowestColumns(status.slowest), status.slowest, "No request has ended.");
}

function setConnection(text, className) {
  Object.assign(byId("connection"), { textContent: text, className });
  document.querySelector("main").classList.toggle("stale", className === "bad");
}

function askForToken(why) {
  sessionStorage.removeItem("token");
  setConnection(why, "bad");
  byId("login").hidden = false;
  byId("token").focus();
}

async function poll() {
  const token = sessionStorage.getItem("token");
  try {
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const response = await fetch("status", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) return askForToken("That token was refused");
    if (!response.ok) throw new Error(`status ${response.status}`);
    show(await response.json());
    document.querySelector("main").hidden = false;
    setConnection("Live", "good");
  } catch (error) {
    setConnection(`No answer from the router: ${error.message}`, "bad");
  }
  setTimeout(poll, POLL_MS);
}

function useToken(token) {
  // A header can hold nothing else, and no token does.
  if (!/^[ -~]+$/.test(token)) return askForToken("That token was refused");
  sessionStorage.setItem("token", token);
  byId("login").hidden = true;
  poll();
}

byId("legend").append(...["hold", "prefill", "decode"].map((part) => element("span", `key ${part}`, PARTS[part])));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value.trim());
});
// A fragment never reaches a server or its logs.
const linked = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
if (linked) {
  history.replaceState(null, "", location.pathname);
  useToken(linked);
} else if (document.body.dataset.needsToken === "true" && !sessionStorage.getItem("token")) {
  askForToken("This router needs its --admin-token");
} else {
  poll();
}
