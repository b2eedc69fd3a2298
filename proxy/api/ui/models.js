// The models with their buttons.

import { swatch } from "./colours.js";
import { actionButton, byId, h, meter, numberColumn as number, table, update } from "./dom.js";
import { clock, counted, duration, percent, rate, whole } from "./format.js";

const FEW = 12; // up to here rows never move; beyond, the active and failed ones come first
const LONGEST_NOTICE = 40; // characters of names; more are only counted

export const repliesOf = (model) => model.copies.reduce((sum, backend) => sum + backend.replies, 0);
export const cardsOf = (model) => model.load?.cards ?? model.copies.flatMap((backend) => backend.cards);
const speedOf = (model) => model.copies.reduce((sum, backend) => sum + backend.tokens_per_second, 0);
const isActive = (model) => ["loaded", "loading", "waiting", "unloading"].includes(model.state);

const COLUMNS = [
  { title: "Model", kind: "name", cell: name },
  { title: "State", kind: "state", cell: state },
  { title: "Cards", kind: "places", cell: (model) => cardsOf(model).join(" ") || null },
  number("GPU layers", null, layers),
  number("Mean tok/s", "Output speed since the proxy started", (model) => rate(model.mean_tokens_per_second)),
  number("Tok/Wh", "Generated tokens per watt-hour that its cards used, idle time included", (model) =>
    whole(model.tokens_per_watt_hour),
  ),
  number("Restored", "Prompt tokens spared by carrying conversations over swaps", (model) => whole(model.kv_saved_tokens || null)),
];

let onTop = new Set();

export function showModels({ models, waiting }) {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = models.filter((model) => {
    const text = [model.name, model.title, ...model.aliases, ...cardsOf(model)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word) || model.state.startsWith(word));
  });
  // No row moves under the pointer, where a click would meet another model's button.
  if (!byId("model-list").matches(":hover")) {
    onTop = new Set(models.filter((model) => isActive(model) || model.state === "failed").map((model) => model.name));
  }
  if (models.length > FEW) shown.sort((a, b) => onTop.has(b.name) - onTop.has(a.name));
  update(byId("model-count"), words.length ? `${shown.length} of ${models.length}` : `${models.length}`);
  const wanted = new Set(waiting.filter((wait) => wait.requests).map((wait) => wait.model));
  const actions = { title: "Action", kind: "action", cell: (model) => action(model, wanted.has(model.name)) };
  const rows = table(
    [...COLUMNS, actions],
    shown,
    (model) => ({ "data-key": model.name, class: model.state }),
    (model) => (model.state === "failed" ? model.failure : null),
  );
  const focused = document.activeElement;
  byId("model-list").classList.toggle("scroll", models.length > FEW);
  update(byId("model-list"), shown.length ? rows : h("p.empty", null, "No model matches."));
  if (focused !== document.activeElement) focused.focus(); // its row has moved
}

function name(model) {
  const others = [model.title, ...model.aliases].filter(Boolean).join(", ");
  return [
    swatch(model.name),
    h("b", null, h("bdi", null, model.name)),
    model.pinned && h("span.tag", null, "pinned"),
    model.trial && h("span.tag.warn", null, "trial"),
    model.trial && h("bdi.others.dim", null, `${model.trial.flags} until ${clock(model.trial.ends_at)}`),
    others && h("bdi.others.dim", null, others),
  ];
}

function state(model) {
  const loading = model.copies.find((backend) => backend.state === "loading");
  const usual = model.load_seconds;
  const notes = [];
  if (model.server && model.server.status !== "loaded") notes.push(model.server.error ?? model.server.status);
  if (model.copies.length > 1) notes.push(`${model.copies.length} backends`);
  if (repliesOf(model)) notes.push(counted(repliesOf(model), "reply", "replies"));
  if (speedOf(model)) notes.push(`${rate(speedOf(model))} tok/s`);
  if (loading?.load_progress != null) notes.push(percent(loading.load_progress));
  if (loading) notes.push(`${duration(loading.seconds)}${usual ? ` of about ${duration(usual)}` : ", first load"}`);
  if (model.state === "waiting" && model.load.evicts.length) notes.push(`for ${namesOrCount(model.load.evicts)}`);
  if (model.state === "loaded" && !notes.length) notes.push("idle");
  if (model.state === "unloaded" && usual) notes.push(`loads in ${duration(usual)}`);
  // An estimate must not look finished.
  const done = loading && (loading.load_progress ?? (usual ? Math.min(0.95, loading.seconds / usual) : null));
  return [h("span.word", null, model.state), h("span.dim", null, notes.join(", ")), done != null && meter(done, `Load of ${model.name}`)];
}

function namesOrCount(names) {
  const listed = names.join(", ");
  return listed.length > LONGEST_NOTICE ? counted(names.length, "model") : listed;
}

function layers(model) {
  const backend = model.copies.find((backend) => backend.layers);
  if (!backend) return null;
  const isPartial = backend.gpu_layers > 0 && backend.gpu_layers < backend.layers;
  const attributes = isPartial ? { class: "warn", title: "The other layers run on the CPU" } : null;
  return h("span", attributes, `${backend.gpu_layers} / ${backend.layers}`);
}

function action(model, isWanted) {
  const isInUse = isWanted || repliesOf(model) > 0;
  if (model.state === "remote") return null;
  if (model.state === "unloading") return button(model, "unload", "Unload", { isOff: !isInUse });
  if (model.state === "waiting") return button(model, "unload", "Cancel");
  if (isActive(model)) return button(model, "unload", "Unload", { notice: isInUse ? "after its replies" : "" });
  const { blocked_by: blockers, evicts, waits_for: sweeps } = model.load;
  if (blockers.length) return button(model, "load", "Load", { notice: `blocked by ${namesOrCount(blockers)}`, names: blockers, isOff: true });
  const notice = [sweeps.length && `waits for ${sweeps.join(", ")}`, evicts.length && `evicts ${namesOrCount(evicts)}`];
  return button(model, "load", "Load", { notice: notice.filter(Boolean).join(", "), names: evicts });
}

function button(model, verb, label, { notice = "", names = [], isOff = false } = {}) {
  const note = h("span.notice", { class: names.length && !isOff ? "warn" : "dim", title: names.join("\n") || null }, notice || null);
  // Unlike `disabled`, aria-disabled leaves the keyboard's focus where it is.
  const description = `${label} ${model.name}${notice && ` (${notice})`}`;
  return h("div", null, note, actionButton(verb, model.name, label, description, { "aria-disabled": isOff && "true" }));
}
