// A model's median speeds for each setup (its group, build and flags), and a plot by context depth.

import { Refusal, read } from "./api.js";
import { nthColour } from "./colours.js";
import { byId, h, numberColumn as number, table, update } from "./dom.js";
import { clock, percent, rate, whole } from "./format.js";

const PLOTTED = 5; // of the latest setups
const PAUSE_MS = 15000; // the query is the proxy's dearest, so it is repeated only this often
const [chooser, measure] = [byId("speed-model"), byId("speed-measure")];
const FORMATS = { output_rate: rate, clocked_rate: rate, prefill_rate: whole, acceptance: percent };
const COLUMNS = [
  { title: "Since", kind: "name", cell: (s) => [h("i.swatch", s.colour ? { style: s.colour } : { class: "off" }), clock(s.first_at)] },
  { title: "Group", cell: (s) => setups.some((other) => other.group !== s.group) && s.group },
  { title: "Build", cell: (s) => (s.build ? h("span", { title: s.flags }, s.build) : null) },
  number("Replies", "The latest that the medians are taken over", (s) => whole(s.overall.replies)),
  number("Tok/s", "Median output speed", (s) => rate(s.overall.output_rate)),
  number("Clocked", "The same by the proxy's clock, where the server measured none", (s) => rate(s.overall.clocked_rate)),
  number("Prefill", "Median prefill speed", (s) => whole(s.overall.prefill_rate)),
  number("Accepted", "The median share of drafted tokens that were accepted", (s) => percent(s.overall.acceptance)),
];

let setups = [];
let isStale = true;
let isAsking = false;
let askedAt = -Infinity;

/** Has `followSpeeds` ask again: in a while, or at once. */
export function outdateSpeeds(atOnce = false) {
  isStale = true;
  if (atOnce || !setups.length) askedAt = -Infinity;
}

export async function followSpeeds() {
  if (isAsking || !isStale || performance.now() - askedAt < PAUSE_MS) return;
  [isAsking, isStale, askedAt] = [true, false, performance.now()];
  try {
    const chosen = chooser.value;
    const answer = await read("speeds", chosen ? { model: chosen } : { latest: 1 });
    if (chooser.value !== chosen) return;
    update(chooser, answer.models.toSorted().map((name) => h("option", { value: name, "data-key": name }, name)));
    chooser.value = chosen || answer.models[0];
    setups = answer.setups.reverse().map((setup, n) => ({ ...setup, colour: n < PLOTTED && nthColour(n) }));
    showSpeeds();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    isStale = true;
    update(byId("speed-panel"), h("p.empty", null, error.message));
  } finally {
    isAsking = false;
  }
}

export function showSpeeds() {
  chooser.hidden = measure.hidden = !chooser.options.length;
  if (!setups.length) return update(byId("speed-panel"), h("p.empty", null, "No reply has been timed yet."));
  const list = table(COLUMNS, setups, (s) => ({ "data-key": s.first_at }), (s) => s.changes.join("\n") || null);
  update(byId("speed-panel"), h("div.scroll", { tabindex: 0 }, list), plot(measure.value));
}

function plot(key) {
  const lines = setups.filter((s) => s.colour).map((s) => ({ ...s, points: s.by_depth.filter((at) => at[key] != null) }));
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return h("p.empty", null, "No reply has measured this.");
  const depths = [...new Set(points.map((at) => at.depth))].sort((a, b) => a - b);
  const top = roundedUp(Math.max(...points.map((at) => at[key]))) || 1;
  const x = (depth) => `${(100 * (depths.indexOf(depth) + 0.5)) / depths.length}%`;
  const y = (value) => `${100 * (1 - value / top)}%`;
  const grid = [0, top / 2, top].flatMap((value) => [
    h("line.grid", { x1: 0, x2: "100%", y1: y(value), y2: y(value) }),
    h("text", { x: -8, y: y(value), dy: 4, "text-anchor": "end" }, key === "acceptance" ? percent(value) : `${value}`),
  ]);
  const labels = depths.map((depth) => h("text", { x: x(depth), y: "100%", dy: 18, "text-anchor": "middle" }, depth ? `${depth / 1024}k+` : "0+"));
  const curve = ({ colour, points }) =>
    h(
      "g",
      { style: colour },
      points.slice(1).map((to, n) => h("line", { x1: x(points[n].depth), y1: y(points[n][key]), x2: x(to.depth), y2: y(to[key]) })),
      points.map((at) => h("circle", { cx: x(at.depth), cy: y(at[key]), r: 4 }, h("title", null, `${FORMATS[key](at[key])} over ${at.replies} replies`))),
    );
  const caption = `${measure.selectedOptions[0].text}, by tokens of context`;
  const drawing = h("svg", { role: "img", "aria-label": caption }, grid, labels, lines.reverse().map(curve));
  return h("figure", null, drawing, h("figcaption.dim", null, caption));
}

/** Up to one significant digit: 37 becomes 40. */
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Number((Math.ceil(value / unit) * unit).toPrecision(2));
}
