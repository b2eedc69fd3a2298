// Models get their colours in the order in which they first held cards, so neighbours differ.

import { h } from "./dom.js";

const HUES = [255, 65, 160, 325, 205, 25, 115, 290];
const colours = new Map();

export const nthColour = (n) => `--hue:${HUES[n % HUES.length]}`;

export function colourOf(model) {
  if (!colours.has(model)) colours.set(model, nthColour(colours.size));
  return colours.get(model);
}

/** Grey for a model that has not been on the timeline. */
export function swatch(model) {
  return h("i.swatch", colours.has(model) ? { style: colourOf(model) } : { class: "off" });
}
