
// The tiles and the tables, and the polling that feeds them.

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const MOST_WORKERS_SHOWN = 200;
const NEEDS_TOKEN = "This router needs its --admin-token.";
const REFUSED = "That token was refused.";
const PARTS = { upload: "upload", hold: "waiting", failed: "failed attempts", prefill: "prefill", decode: "decode", unsplit: "on the worker" };
const CAUSES = {
  appended: "What turns added",
  new: "New conversations",
  evicted: "Evicted between turns",
  moved: "Moved to another worker",
  system_changed: "A changed system prompt",
  tools_changed: "Changed tools",
  history_changed: "A changed history",
};

function tiles(status) {
  const { history, history_step_s: step, waiting_requests: waiting, outcomes_last_minute: outcomes } = status;
  const tile = (title, value, detail, line, className = "") =>
    element("div", `tile ${className}`, small(title), element("strong", "", String(value)), small(detail), line);
  const listed = (counts, describe) => Object.entries(counts).filter(([, count]) => count > 0).map(describe).join(", ");
  const fullness = share(status.working_set_tokens, status.kv_tokens);
  const waitingInAll = sum(Object.values(waiting));
  const runningDetail = status.running_requests === 0 && waiting.room > 0 ? "room is kept for sessions between turns" : "requests on workers";
  const wanted = sum(Object.values(status.workers_wanted));
  const serving = status.workers.filter((worker) => worker.state === "serving").length;
  const byPool = Object.keys(status.workers_wanted).length > 1 ? `; ${listed(status.workers_wanted, ([pool, count]) => `${count} for ${pool}`)}` : "";
  return [
    tile("Running", status.running_requests, runningDetail, chart(history.requests, step)),
    tile("Waiting", waitingInAll, listed(waiting, ([reason, count]) => `${count} for ${REASONS[reason]}`) || "in the router",
      chart(history.waiting, step), waiting.room + waiting.queue > 0 ? "warn" : ""),
    tile("Working set", percent(fullness), `${compact(status.working_set_tokens)} of ${compact(status.kv_tokens)} KV tokens`,
      chart(history.working_set_ratio, step, { limit: 1 }), fullness > 1 ? "warn" : ""),
    tile("Workers wanted", wanted, `${serving} serving${byPool}`, null, wanted > serving ? "warn" : ""),
    tile("Cache hit rate", percent(status.hit_rate), "over the last minute", chart(history.hit_rate, step)),
    tile("Ended in the last minute", sum(Object.values(outcomes)),
      listed(outcomes, ([outcome, count]) => `${count} ${spaced(outcome)}`) || "requests", null),
  ];
}

function workerColumns({ workers, history_step_s: step }) {
  const figure = (worker, text, key, options, className = "") =>
    element("div", `figure ${className}`, element("span", "", text), worker.history && chart(worker.history[key], step, options));
  // All workers share one scale, so that an uneven load shows.
  const busiest = Math.max(1, ...workers.flatMap((worker) => worker.history?.requests ?? []));
  return {
    Worker: (worker) => [`${worker.index} · `, copyable(worker.url, severityOf(worker) !== "good"), rankOf(worker), small([worker.role === "prefill" && "prefill only", worker.models?.join(", ")].filter(Boolean).join(" · "))],
    State: (worker) => [element("b", severityOf(worker), spaced(worker.state)), small(troubleOf(worker), "trouble")],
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
  Request: (request) => copyable(request.request_id),
  Prompt: (request) => `${compact(request.estimated_prompt_tokens)} tokens`,
  "Waits for": (request) => REASONS[request.waits_for],
  Waited: (request) => element("b", "", duration(request.waited_ms)),
};

/** A reply that isn't streamed shows no first token, so its time on the worker can't be split. */
function split({ dispatched_ms: dispatched, ttft_ms: ttft, e2e_ms: e2e, failed_attempts_ms: failed, queued_ms: queued, held_ms: held, streamed }) {
  const before = (dispatched ?? e2e) - failed;
  const hold = Math.min(queued + held, before);
  const inRouter = { upload: before - hold, hold, failed };
  if (dispatched === null) return inRouter;
  if (ttft === null) return { ...inRouter, [streamed ? "prefill" : "unsplit"]: e2e - dispatched };
  return { ...inRouter, prefill: ttft - dispatched, decode: e2e - ttft };
}

function slowestColumns([slowest]) {
  const bar = (request) => {
    const parts = Object.entries(split(request)).filter(([, ms]) => ms >= request.e2e_ms / 200);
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
    Request: (request) => [copyable(request.request_id), request.outcome === "ok" ? null : small([spaced(request.outcome), request.status].filter(Boolean).join(", "), "bad")],
    Worker: (request) => [String(request.worker ?? "–"), small(request.prefill_worker !== null && `prefilled on ${request.prefill_worker}`), small(request.attempts > 1 && `${request.attempts} attempts`)],
    Prompt: (request) => [`${compact(request.prompt_tokens ?? request.estimated_prompt_tokens ?? 0)} tokens`, small(cached(request)), small(spaced(request.miss_cause))],
    Total: (request) => element("b", "", duration(request.e2e_ms)),
    "Where the time went": bar,
  };
}

function show(status) {
  noteSelection();
  redraw(byId("about"), [new Text(`${status.policy} · version ${status.version} · up ${duration(status.uptime_s * 1000)}`)]);
  const finding = ([key, severity, headline, ...detail]) =>
    keyed(key, Object.assign(element("li", severity, element("b", "", headline), " ", element("span", "detail", ...detail)), { tabIndex: 0 }));
  redraw(byId("findings"), findings(status).map(finding));
  redraw(byId("tiles"), tiles(status));
  const idOf = (request) => request.request_id;
  fill(byId("waiting"), WAITING_COLUMNS, status.longest_waiting, idOf, "Nothing is waiting.");
  fill(byId("slowest"), slowestColumns(status.slowest), status.slowest, idOf, "No request has ended.");
  fill(byId("prefill"), PREFILL_COLUMNS, prefillRows(status), (row) => row.cause, "Nothing has been prefilled.");
  const shown = troubledFirst(status.workers).slice(0, MOST_WORKERS_SHOWN);
  fill(byId("workers"), workerColumns(status), shown, (worker) => worker.id, "There are no workers.");
  byId("left-out").textContent = shown.length < status.workers.length ? `${shown.length} of ${status.workers.length} are shown. /status has them all.` : "";
}

/** When the figures on the page came. */
let shownAt = null;

/** `outage` says why the figures are not live, if they aren't. */
function setConnection(outage) {
  if (outage) noteSelection();
  const age = outage && shownAt !== null ? ` The figures below are ${duration(Date.now() - shownAt)} old.` : "";
  redraw(byId("outage"), [new Text(outage + age)]);
  byId("outage").hidden = !outage;
  byId("live").hidden = Boolean(outage);
  document.querySelector("main").classList.toggle("stale", Boolean(outage));
}

function askForToken(why) {
  sessionStorage.removeItem("token");
  [document.querySelector("main"), byId("outage"), byId("live")].forEach((part) => (part.hidden = true));
  byId("login").hidden = false;
  byId("why").textContent = why;
  byId("token").value = "";
  byId("token").focus();
}

async function poll() {
  const token = sessionStorage.getItem("token");
  try {
    const headers = token ? { authorization: `Bearer ${token}` } : {};
    const response = await fetch("status", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) return askForToken(token ? REFUSED : NEEDS_TOKEN);
    if (response.ok) {
      show(await response.json());
      shownAt = Date.now();
      document.querySelector("main").hidden = false;
      setConnection("");
    } else {
      // A proxy in front of the router may answer with anything.
      const refusal = await response.json().catch(() => null);
      setConnection(`Status ${response.status}: ${refusal?.error?.message ?? "the router's figures can't be had"}.`);
    }
  } catch (error) {
    setConnection(`No answer from the router (${error.message}).`);
  }
  setTimeout(poll, POLL_MS);
}

function useToken(token) {
  // A header can hold nothing else, and no token does.
  if (!/^[ -~]+$/.test(token)) return askForToken(REFUSED);
  sessionStorage.setItem("token", token);
  byId("login").hidden = true;
  poll();
}

byId("legend").append(...["hold", "failed", "prefill", "decode"].map((part) => element("span", `key ${part}`, PARTS[part])));
document.addEventListener("focusin", ({ target }) => {
  if (target.matches(".copyable")) getSelection().selectAllChildren(target);
});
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
  askForToken(NEEDS_TOKEN);
} else {
  poll();
}
