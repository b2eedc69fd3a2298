// One request in full, in a dialog: where its time went, why its cache missed, and its bodies.

import { read } from "./api.js";
import { byId, h, update } from "./dom.js";
import { clock, duration, percent, rate, whole } from "./format.js";
import { PHASES, outputLength, progress, promptLength, result } from "./requests.js";

const dialog = byId("request");
let shown = null;

export async function openRequest(id) {
  const request = await read(`requests/${id}`);
  byId("request-capture").replaceChildren(...capture(request));
  show(request);
  dialog.showModal();
}

/** Keeps an open request up to date until it has ended. The list spares fetching its bodies again. */
export async function followRequest(inFlight) {
  if (!dialog.open || !shown.phase) return;
  const { id } = shown;
  const request = inFlight.find((request) => request.id === id) ?? (await read(`requests/${id}`));
  if (shown.id === id) show(request);
}

export function closeRequest() {
  dialog.close();
}

function show(request) {
  shown = request;
  const { usage, speeds } = statistics(request);
  const facts = {
    Client: request.client,
    Route: request.route,
    Model: `${request.model}${request.group && ` on ${request.group}`}`,
    Priority: request.priority,
    Phase: request.phase && progress(request),
    Because: request.cause,
    Result: request.outcome && [result(request), ` at ${clock(request.at)}`],
    Error: request.error,
    Tokens: usage,
    Speed: speeds,
    "Cache miss": request.cache_miss,
    Build: request.build,
    Command: request.flags && h("code", null, request.flags),
  };
  const given = Object.entries(facts).filter(([, value]) => value);
  update(byId("request-title"), `Request ${request.id}`);
  update(byId("request-facts"), given.flatMap(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
  update(byId("request-phases"), Object.keys(PHASES).flatMap((phase) => phaseRow(phase, request)));
}

function statistics(r) {
  const speeds = [
    r.prefill_rate && `prefill ${rate(r.prefill_rate)} tok/s`,
    r.output_rate && `output ${rate(r.output_rate)} tok/s`,
    r.clocked_rate && `output ${rate(r.clocked_rate)} tok/s by the proxy's clock`,
    r.acceptance != null && `${percent(r.acceptance)} of drafts accepted`,
  ];
  const output = outputLength(r);
  return {
    usage: r.prompt_tokens != null && `${whole(promptLength(r))} in (${whole(r.cached_tokens)} cached)${output ? `, ${output} out` : ""}`,
    speeds: speeds.filter(Boolean).join(", "),
  };
}

/** Each bar begins where the one above it ended. */
function phaseRow(phase, { seconds, total_seconds: total }) {
  const names = Object.keys(PHASES);
  const before = names.slice(0, names.indexOf(phase)).reduce((sum, name) => sum + seconds[name], 0);
  const share = (part) => `${(100 * part) / (total || 1)}%`;
  const bar = h("span", { style: `margin-left:${share(before)};width:${share(seconds[phase])}` });
  return [h("dt", { title: PHASES[phase] }, phase), h("dd", null, h("span", null, duration(seconds[phase])), h("span.meter", null, bar))];
}

function capture({ capture, cache_miss: miss }) {
  if (!capture) return miss ? [h("p.dim", null, "With ", h("code", null, "capture"), " on, recent requests also show the text that differs.")] : [];
  const { sent, forwarded, first_difference: found } = capture;
  const body = (title, text) => h("details", null, h("summary", null, title), h("pre", null, indented(text)));
  return [
    found && difference(found),
    body(sent === forwarded ? "Body, forwarded unchanged" : "Body as sent", sent),
    sent !== forwarded && body("Body as forwarded", forwarded),
  ].filter(Boolean);
}

function difference({ earlier_request: other, path, earlier, later }) {
  let same = 0;
  while (earlier?.[same] && earlier[same] === later?.[same]) same++;
  const excerpt = (label, text) => [
    h("dt", null, label),
    h("dd", null, text == null ? "ends before this" : h("code", null, text.slice(0, same), h("mark", null, text.slice(same)))),
  ];
  const heading = h("h3", null, `First difference from request ${other}, at `, h("code", null, path));
  return h("div", null, heading, h("dl", null, excerpt("Then", earlier), excerpt("Now", later)));
}

/** Numbers keep their own digits, since JavaScript would round a 64-bit seed. */
function indented(text) {
  const exact = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  try {
    return JSON.stringify(JSON.parse(text, exact), null, 2);
  } catch {
    return text;
  }
}
