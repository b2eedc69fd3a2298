// Asks the proxy what is new once a second while the page is in view, and shows it.

import { press } from "./actions.js";
import { Refusal, hasKey, read, setKey } from "./api.js";
import { showCards, spanKey } from "./cards.js";
import { colourOf } from "./colours.js";
import { byId, h, update } from "./dom.js";
import { clock, rate, today } from "./format.js";
import { followLog, offerSources, restartLog } from "./log.js";
import { showModels } from "./models.js";
import { closeRequest, followRequest } from "./request.js";
import { showEnded, showInFlight } from "./requests.js";
import { followSpeeds, outdateSpeeds, showSpeeds } from "./speeds.js";

const PAUSE_MS = 1000;
const REQUESTS_SHOWN = 100;
const IN_FLIGHT_SHOWN = 50;
const SPANS_KEPT = 1000;
const main = document.querySelector("main");

let status = null;
let inFlight = null;
let past = null; // read afresh whenever the proxy has restarted
let heardAt = null;
let isWanted = false; // another round, at once
let wake = () => {};

function refresh() {
  isWanted = true;
  wake();
}

async function poll() {
  const [fresh, requests] = await Promise.all([read("status"), read("requests", { limit: IN_FLIGHT_SHOWN })]);
  if (fresh.started !== status?.started) {
    past = { latest: null, shownOn: null, requests: [], spans: new Map() };
    restartLog();
    closeRequest();
  }
  [status, inFlight] = [fresh, requests];
  main.hidden = false;
  offerSources(status.models);
  // Without `after`, the answer includes the proxy's earlier runs.
  const history = await read("history", past.latest === null ? {} : { after: past.latest });
  if (history.latest !== past.latest) note(history);
  followSpeeds(); // not awaited, since a slow disk must not stop the rest of the page
  show();
  await Promise.all([followLog(), followRequest(inFlight.requests)]);
}

function note({ latest, requests, spans }) {
  for (const span of spans) past.spans.set(spanKey(span), span);
  const ordered = [...past.spans.values()].sort((a, b) => a.started - b.started);
  const kept = ordered.filter((span, n) => !span.stopped || n >= ordered.length - SPANS_KEPT);
  past.spans = new Map(kept.map((span) => [spanKey(span), span]));
  for (const span of kept) if (span.cards.length && span.kind !== "hold") colourOf(span.model);
  past.requests = [...past.requests, ...requests].slice(-REQUESTS_SHOWN);
  if (requests.length || past.latest === null) {
    past.shownOn = null;
    outdateSpeeds();
  }
  past.latest = latest;
}

function show() {
  const { models, waiting, replying, config_problem: problem } = status;
  const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);
  const total = (value, label) => h("span", null, h("b", null, `${value}`), ` ${label}`);
  const speed = sum(inFlight.requests, (request) => request.tokens_per_second);
  update(
    byId("summary"),
    total(sum(models, (model) => model.state === "loaded"), "loaded"),
    total(replying, "replying"),
    total(sum(waiting, (wait) => wait.requests), "waiting"),
    speed > 0 && total(rate(speed), "tok/s"),
  );
  update(byId("history-problem"), status.history_problem);
  byId("config-problem").hidden = !problem;
  update(byId("config-problem").querySelector("pre"), problem);
  showCards(status, past);
  showModels(status);
  showInFlight(inFlight, waiting);
  // After midnight, yesterday's times need their date.
  if (past.shownOn !== today()) showEnded(past.requests);
  past.shownOn = today();
}

function showConnection(error) {
  const needsKey = error instanceof Refusal && (error.status === 401 || (error.status === 403 && hasKey()));
  const [state, label] = !error ? ["live", "Live"] : needsKey ? ["locked", "Key needed"] : ["lost", "Not connected"];
  document.body.dataset.connection = state;
  document.title = error ? `${label} · llama-dealer` : "llama-dealer";
  update(byId("connection"), label);
  if (!error) heardAt = Date.now() / 1000;

  if (error && !(error instanceof Refusal)) reportError(error);
  const cause = error?.status === 0 ? `${error.message}.` : `The proxy cannot be used: ${error?.message}.`;
  update(byId("lost"), `${cause} Trying again.${heardAt ? ` This is how things stood at ${clock(heardAt)}.` : ""}`);
  byId("lost").hidden = state !== "lost";

  if (needsKey) askForKey(error);
  byId("sign-in").hidden = !needsKey;
  byId("forget").hidden = !hasKey();
}

function askForKey(refusal) {
  if (hasKey()) {
    update(byId("key-problem"), refusal.status === 401 ? "The proxy refused that key." : `Refused: ${refusal.message}.`);
    setKey(null);
  }
  main.hidden = true;
  update(byId("summary"));
  closeRequest();
  if (byId("sign-in").hidden) {
    byId("sign-in").hidden = false;
    byId("key").select();
  }
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim(), byId("remember").checked);
  byId("key").value = "";
  update(byId("key-problem"));
  refresh();
};
byId("forget").onclick = () => {
  setKey(null);
  location.reload();
};
main.onclick = async ({ target }) => {
  if (!target.dataset.action || target.hasAttribute("aria-disabled")) return;
  await press(target);
  refresh();
};
byId("filter").oninput = () => showModels(status);
byId("window").onchange = show;
byId("source").onchange = () => {
  restartLog();
  refresh();
};
byId("speed-measure").onchange = showSpeeds;
byId("speed-model").onchange = () => {
  outdateSpeeds(true);
  refresh();
};
document.onvisibilitychange = () => {
  if (!document.hidden) refresh();
};
document.onkeydown = (event) => {
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, select")) {
    event.preventDefault();
    byId("filter").select();
  }
};

for (;;) {
  isWanted = false;
  showConnection(await poll().catch((error) => error));
  if (isWanted) continue;
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(() => document.hidden || resolve(), PAUSE_MS);
  });
}
