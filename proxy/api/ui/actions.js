// What the buttons do. Whatever costs a model its cards, or a client its reply, is asked about first.

import { act, read } from "./api.js";
import { byId, h, update } from "./dom.js";
import { counted, duration } from "./format.js";
import { cardsOf, repliesOf } from "./models.js";
import { openRequest } from "./request.js";

const DOUBLE_CLICK_MS = 800;
const HOLD_LENGTHS = { "Until released": "", "For 1 hour": 3600, "For 4 hours": 4 * 3600, "For 12 hours": 12 * 3600 };
const ACTIONS = { load, unload, hold, release, cancel, open: openRequest };

const [dialog, form] = [byId("question"), byId("question-form")];
let isBusy = false;
let last = { button: null, at: -Infinity };

/** Runs the action that a button's `data-action` names, on its `data-subject`. */
export async function press(button) {
  // The second click of a double click would meet a Load button that has become Unload.
  if (isBusy || (button === last.button && performance.now() - last.at < DOUBLE_CLICK_MS)) return;
  const [{ action, subject }, label] = [button.dataset, button.textContent];
  isBusy = true;
  try {
    if (await ACTIONS[action](subject)) last = { button, at: performance.now() };
  } catch (error) {
    await ask(action === "open" ? `Request ${subject}` : `${label} ${subject ?? ""} failed`, error.message, null);
  } finally {
    isBusy = false;
  }
}

/** Asks again if more models would be evicted than the answer was given for. */
async function load(name) {
  for (let agreed = []; ; ) {
    const { models } = await read("status");
    const model = models.find((model) => model.name === name);
    const victims = model?.load?.evicts ?? [];
    if (victims.every((victim) => agreed.includes(victim))) return act("load", { model: name });
    const opening = `${agreed.length ? "More has been loaded meanwhile. " : ""}It needs ${cardsOf(model).join(", ")}.`;
    const lines = victims.map((victim) => `• ${victim}${costOfEvicting(models.find((model) => model.name === victim))}`);
    if (!(await ask(`Load ${name}?`, [`${opening} That evicts:`, ...lines].join("\n"), "Evict and load"))) return false;
    agreed = victims;
  }
}

function costOfEvicting(model) {
  const notes = [
    model && repliesOf(model) && `after ${counted(repliesOf(model), "reply", "replies")} in progress`,
    model?.load_seconds && `${duration(model.load_seconds)} to load again`,
  ].filter(Boolean);
  return notes.length ? ` (${notes.join("; ")})` : "";
}

async function unload(name) {
  const { models, waiting } = await read("status");
  const model = models.find((model) => model.name === name);
  const replies = model ? repliesOf(model) : 0;
  const queued = waiting.find((wait) => wait.model === name)?.requests;
  const warnings = [
    model?.pinned && "It is pinned, so nothing else would unload it.",
    replies && `It stops after ${counted(replies, "reply", "replies")} in progress.`,
    queued && `${counted(queued, "waiting request")} would load it again.`,
  ].filter(Boolean);
  const force = Boolean(replies || queued) && checkbox("force", "Force: end its requests now, with an error");
  const answer = warnings.length ? await ask(`Unload ${name}?`, warnings.join("\n"), "Unload", force) : new FormData();
  return answer && act("unload", { model: name, force: answer.has("force") });
}

async function hold() {
  const { cards } = await read("status");
  const lengths = Object.entries(HOLD_LENGTHS).map(([label, value]) => h("option", { value }, label));
  const answer = await ask(
    "Hold cards for another program?",
    "Their models are unloaded, and requests that need these cards are refused.",
    "Hold",
    h("fieldset", { "aria-label": "Cards" }, cards.map(({ name }) => checkbox("cards", name, { value: name, checked: "" }))),
    h("select", { name: "seconds", "aria-label": "How long" }, lengths),
    checkbox("force", "Force: end the replies in progress now, with an error"),
  );
  const seconds = Number(answer?.get("seconds")) || null;
  return answer && act("holds", { cards: answer.getAll("cards"), seconds, force: answer.has("force") });
}

async function release(id) {
  const answer = await ask(`Release hold ${id}?`, "Models may load on its cards at once.", "Release");
  return answer && act("holds/release", { id: Number(id) });
}

async function cancel(id) {
  const { model, client } = await read(`requests/${id}`);
  const answer = await ask(`End request ${id}?`, `It is for ${model}. Its client, ${client}, gets an error.`, "End it");
  return answer && act(`requests/${id}/cancel`, {});
}

function checkbox(name, label, attributes) {
  return h("label", null, h("input", { type: "checkbox", name, ...attributes }), " ", label);
}

/** Resolves to the FormData of `fields` for a yes, and otherwise to null. Without `yes` it only tells. */
function ask(title, text, yes, ...fields) {
  update(byId("question-title"), title);
  update(byId("question-text"), text);
  byId("question-fields").replaceChildren(...fields.filter(Boolean));
  update(byId("question-yes"), yes);
  update(byId("question-no"), yes ? "Cancel" : "Close");
  byId("question-yes").hidden = !yes;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes" ? new FormData(form) : null);
  });
}
