// The cards: who has each, its sensors and its timeline, and the holds on them.

import { colourOf, swatch } from "./colours.js";
import { actionButton, byId, h, meter, shortName, update } from "./dom.js";
import { clock, duration, gibibytes, percent, whole } from "./format.js";

const WINDOWS = [60, 120, 300, 900, 3600, 4 * 3600, 86400];
const BARS_ACROSS = 300; // of the narrowest, which is 3 pixels
const STOP_REASONS = {
  conflict: "evicted",
  abandoned: "abandoned",
  ttl: "unloaded while idle",
  manual: "unloaded as asked",
  reload: "unloaded for a new configuration",
  crash: "crashed",
  load_failed: "failed to load",
  shutdown: "stopped with the proxy",
};

let drawn = null;

const isBroken = (span) => ["crash", "load_failed"].includes(span.stop_reason);

/** `launch` alone would not do, since it starts again with each run of the proxy. */
export const spanKey = (span) => `${span.started} ${span.launch}`;

export function showCards({ cards, holds, now, started }, { spans, latest }) {
  update(byId("holds"), holds.map(holdLine));
  byId("hold").hidden = !cards.length;
  if (!cards.length) {
    drawn = null;
    return update(byId("card-rows"), h("p.empty", null, "No model claims a card."));
  }
  const [oldest] = spans.values();
  const fitting = WINDOWS.find((length) => length >= now - Math.min(started, oldest?.started ?? now)) ?? WINDOWS.at(-1);
  const length = Number(byId("window").value) || fitting;
  const hasSensors = cards.some((card) => sensors(card).some(Boolean));
  // A day's timeline has thousands of bars, and moves by a pixel only every minute or so.
  const stamp = [started, latest, length, Math.floor((1000 * now) / length), ...cards.map((card) => card.name)].join();
  const recent = stamp === drawn ? [] : [...spans.values()].filter((span) => (span.stopped ?? now) > now - length);
  drawn = stamp;
  byId("card-rows").classList.toggle("with-sensors", hasSensors);
  const row = (card) =>
    h(
      "div.card",
      { "data-key": card.name },
      h("b", { title: card.description }, card.name),
      h("span.owners", null, card.owners.length ? card.owners.map(owner) : h("span.dim", null, "free")),
      h("span.sensors", { hidden: !hasSensors }, sensors(card).map((text) => h("span", null, text))),
      track(card.name, recent, now, length, stamp),
    );
  const ticks = [ago(length), ago(length / 2), "now"];
  const axis = h("div.axis.dim", { "aria-hidden": "true" }, ticks.map((tick) => h("span", null, tick)));
  update(byId("card-rows"), cards.map(row), axis);
}

/** Unlike `duration`, this does not round: half of five minutes is 2.5 min. */
function ago(seconds) {
  if (seconds < 120) return `${seconds} s ago`;
  return seconds < 7200 ? `${seconds / 60} min ago` : `${seconds / 3600} h ago`;
}

function holdLine({ id, cards, until, cause }) {
  return h(
    "li",
    { "data-key": id },
    h("b", null, `Hold ${id}`),
    h("span", null, `${cards.join(", ")} until ${until ? clock(until) : "released"}`),
    h("span.warn", null, cause && `not free yet: ${cause}`),
    actionButton("release", id, "Release", `Release hold ${id}`),
  );
}

function owner({ model, state }) {
  return h("span.owner", { title: model }, swatch(model), shortName(model), state !== "loaded" && h("span.dim", null, state));
}

function sensors({ vram_used: used, vram_total: total, busy, watts, celsius }) {
  const size = total ? ` / ${gibibytes(total)}` : "";
  return [
    used != null && [`${gibibytes(used)}${size} GiB`, total > 0 && meter(used / total, "VRAM in use")],
    busy != null && `${percent(busy)} load`,
    watts != null && `${whole(watts)} W`,
    celsius != null && `${whole(celsius)} °C`,
  ];
}

function track(card, spans, now, length, stamp) {
  // Models that share the card at one time get a lane each.
  const [ends, covered] = [[], []];
  const own = spans.filter((span) => span.cards.includes(card));
  const bars = own.map((span) => {
    const free = ends.findIndex((end) => end <= span.started);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = span.stopped ?? Infinity;
    // A busy day has more bars than pixels, so those that another would cover are left out.
    if (own.length > BARS_ACROSS && ends[lane] < covered[lane] && !isBroken(span)) return null;
    covered[lane] = ends[lane] + length / BARS_ACROSS;
    return bar(span, lane, now, length);
  });
  const attributes = { style: `--lanes:${ends.length || 1}`, role: "img", "aria-label": `Timeline of ${card}` };
  return h("div.track", { ...attributes, "data-stamp": stamp }, bars);
}

function bar(span, lane, now, length) {
  const start = Math.max(span.started, now - length);
  const end = span.stopped ?? now;
  const share = (seconds, of) => `${(100 * Math.max(0, seconds / of || 0)).toFixed(2)}%`;
  const isHold = span.kind === "hold";
  const style = [
    isHold ? "--colour:var(--held)" : colourOf(span.model),
    `--lane:${lane}`,
    `--loading:${share((span.loaded ?? end) - start, end - start)}`,
    `right:${share(now - end, length)}`,
    `width:${share(end - start, length)}`,
  ];
  const story = [
    `${span.model} from ${clock(span.started)}`,
    span.loaded && !isHold && `loaded in ${duration(span.loaded - span.started)}`,
    span.stopped && `${isHold ? "released" : (STOP_REASONS[span.stop_reason] ?? "stopped")} at ${clock(span.stopped)}`,
  ];
  const attributes = {
    "data-key": spanKey(span),
    class: isBroken(span) ? "broken" : end - start < length / BARS_ACROSS && "thin",
    style: style.join(";"),
    title: story.filter(Boolean).join(", "),
  };
  return h("div.bar", attributes, end - start > length / 30 && shortName(span.model));
}
