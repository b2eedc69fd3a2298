// The tables of requests: those in flight with what they wait for, and those that have ended.

import { swatch } from "./colours.js";
import { actionButton, byId, h, meter, numberColumn as number, shortName, table, update } from "./dom.js";
import { clock, counted, duration, percent, rate, whole } from "./format.js";

const WAITS_SHOWN = 5; // the longest; more would push the requests out of view
const SPEED_HINT =
  "Tokens after the first, per second. Older builds of llama.cpp count the first too, and so report more for a short reply";
export const PHASES = {
  cards: "waiting for cards",
  load: "waiting for the load",
  slot: "waiting for a slot",
  restore: "restoring its cache",
  prefill: "prefill",
  output: "output",
};

export const promptLength = (r) => (r.prompt_tokens == null ? null : r.prompt_tokens + r.cached_tokens);

/** A reply that broke off never got its final count, so it has only the last that was known. */
export function outputLength({ outcome, generated_tokens: tokens }) {
  return tokens == null || outcome === "ok" ? whole(tokens) : `${whole(tokens)}+`;
}

const ID = { title: "ID", kind: "id", cell: (r) => actionButton("open", r.id, `${r.id}`, `Request ${r.id}`, { class: "link" }) };
const MODEL = { title: "Model", kind: "name", cell: (r) => (r.model ? [swatch(r.model), h("bdi", null, r.model)] : null) };
const CLIENT = { title: "Client", kind: "client", cell: (r) => h("div", { title: r.client }, shortName(r.client)) };
const IN_FLIGHT = [
  ID,
  MODEL,
  CLIENT,
  { title: "Priority", cell: (r) => r.priority !== "normal" && h("span.tag", null, r.priority) },
  { title: "Phase", kind: "state", cell: progress },
  number("For", "Since it arrived", (r) => duration(r.total_seconds)),
  { title: "Action", kind: "action", cell: (r) => actionButton("cancel", r.id, "Cancel", `Cancel request ${r.id}`) },
];
const ENDED = [
  ID,
  { title: "Ended", kind: "time", cell: (r) => clock(r.at) },
  MODEL,
  CLIENT,
  { title: "Result", kind: "result", cell: result },
  number("Waited", "For cards, the load and a slot", (r) => (r.queue_seconds < 0.05 ? null : duration(r.queue_seconds))),
  number("In", "Prompt tokens", (r) => whole(promptLength(r))),
  number("Cached", "The share of the prompt that was reused", cached),
  number("Out", "Generated tokens. With a +, the last count before the reply broke off", outputLength),
  number("Tok/s", SPEED_HINT, (r) => rate(r.output_rate)),
  number("Accepted", "The share of drafted tokens that were accepted", (r) => percent(r.acceptance)),
  number("Total", "From arrival to the last byte", (r) => duration(r.total_seconds)),
];

export function showInFlight({ requests, unlisted }, waits) {
  const wait = ({ model, requests, seconds, cause }) =>
    h(
      "li",
      { "data-key": model },
      h("b", null, h("bdi", null, model)),
      h("span.dim", null, `${requests ? `${counted(requests, "request")} waiting` : "asked to load"}, ${duration(seconds)}`),
      h("span", null, cause),
    );
  const longest = waits.toSorted((a, b) => b.seconds - a.seconds).slice(0, WAITS_SHOWN);
  const others = waits.length - longest.length;
  update(byId("waits"), longest.map(wait), others > 0 && h("li.dim", null, `And ${counted(others, "more model")}.`));
  update(
    byId("flight-list"),
    requests.length > 0 && table(IN_FLIGHT, requests, (r) => ({ "data-key": r.id, class: r.phase })),
    unlisted > 0 && h("p.empty", null, `And ${whole(unlisted)} more.`),
    !requests.length && !waits.length && h("p.empty", null, "Nothing is waiting or running."),
  );
}

export function showEnded(requests) {
  const key = (r) => ({ "data-key": `${r.id} ${r.at}` }); // ids start again if the history is lost
  update(
    byId("request-list"),
    requests.length
      ? table(ENDED, [...requests].reverse(), key, (r) => r.error)
      : h("p.empty", null, "No request yet."),
  );
}

/** A request's phase, and how far the backend says that it has come. */
export function progress({ id, phase, prefill, load_progress: loaded, generated_tokens: tokens, tokens_per_second: speed }) {
  const read = prefill && prefill.cached + prefill.processed;
  const notes = [
    percent(loaded),
    prefill && `${whole(read)}${prefill.total ? ` of ${whole(prefill.total)}` : ""} tokens`,
    tokens && counted(tokens, "token"),
    speed && `${rate(speed)} tok/s`,
  ];
  const done = prefill?.total ? read / prefill.total : loaded;
  return [
    h("span.word", null, PHASES[phase]),
    h("span.dim", null, notes.filter(Boolean).join(", ")),
    done != null && meter(done, `Progress of request ${id}`),
  ];
}

function cached({ cache_reuse: reuse, cache_miss: miss }) {
  return miss && reuse != null ? h("abbr", { title: `Cache miss: ${miss}` }, percent(reuse)) : percent(reuse);
}

export function result({ outcome, status }) {
  if (outcome === "ok" || outcome === "cancelled") return h("span.dim", null, outcome);
  // A stream that broke had begun with a 200.
  return h("span.bad", null, `${status >= 400 ? `${status} ` : ""}${outcome.replace("_", " ")}`);
}
