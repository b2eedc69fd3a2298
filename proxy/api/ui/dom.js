// Building and updating elements. Strings only ever become text nodes or attribute values.

const SVG_TAGS = ["svg", "g", "line", "circle", "text", "title"];
const NAME_ENDING = 10; // characters

export const byId = (id) => document.getElementById(id);

/** `h("td.number.dim", {title}, children...)`. Null and false attributes and children are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (isGiven(value)) setAttribute(element, name, value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter(isGiven));
  return element;
}

/** Changes only what differs, so that focus, selection and scrolling survive. */
export function update(parent, ...children) {
  const keyed = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = children.flat().filter(isGiven);
  const keys = new Set(wanted.map((child) => child.dataset?.key));
  for (const [key, child] of keyed) {
    if (key !== undefined && !keys.has(key)) child.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    const fresh = typeof child === "string" ? new Text(child) : child;
    const key = fresh.dataset?.key;
    const old = key === undefined ? next : keyed.get(key);
    const fits = old?.nodeName === fresh.nodeName && old.dataset?.key === key;
    const placed = fits ? copyInto(old, fresh) : fresh;
    if (placed === next) next = next.nextSibling;
    else parent.insertBefore(placed, next);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

/**
 * A table from `[{title, kind, hint, cell}]`. A column in which no row has anything is left out.
 * A row's cause, if it has one, gets the full width below it.
 */
export function table(columns, rows, attributesOf, causeOf = () => null) {
  const cells = rows.map((row) => columns.map((column) => column.cell(row)));
  const shown = columns.map((_, n) => cells.some((row) => isGiven(row[n])));
  const heads = columns.map(
    ({ title, kind, hint }, n) => shown[n] && h("th", { class: kind, scope: "col", title: hint }, title),
  );
  const lines = rows.flatMap((row, r) => {
    const [attributes, cause] = [attributesOf(row), causeOf(row)];
    const own = columns.map(
      ({ title, kind }, n) => shown[n] && h("td", { class: kind, "data-label": title }, cells[r][n]),
    );
    const below = cause && h("td", { colspan: shown.filter(Boolean).length }, cause);
    // No name has a line break, so this key is nobody else's.
    const key = `${attributes["data-key"]}\n`;
    return [h("tr", attributes, own), below && h("tr.cause", { "data-key": key }, below)];
  });
  return h("table", null, h("thead", null, h("tr", null, heads)), h("tbody", null, lines));
}

export const numberColumn = (title, hint, cell) => ({ title, hint, cell, kind: "number" });

/** A button for one of the actions in actions.js. */
export function actionButton(action, subject, label, description, attributes) {
  return h("button", { "data-action": action, "data-subject": subject, "aria-label": description, ...attributes }, label);
}

/** A name that gives up its middle when there is no room, since quantisations and addresses differ at the end. */
export function shortName(name) {
  const characters = [...name];
  const ending = characters.splice(-NAME_ENDING).join("");
  return h("bdi.short", null, h("span", null, characters.join("")), h("span", null, ending));
}

export function meter(fraction, label) {
  const percent = Math.round(100 * Math.min(1, fraction));
  const attributes = { role: "progressbar", "aria-label": label, "aria-valuenow": percent };
  return h("span.meter", attributes, h("span", { style: `width:${percent}%` }));
}

const isGiven = (value) => value != null && value !== false;

function copyInto(old, fresh) {
  // A stamp stands for all that is inside, so a fresh element with the old stamp may be empty.
  if (old.isEqualNode(fresh) || (fresh.dataset?.stamp && fresh.dataset.stamp === old.dataset.stamp)) return old;
  if (old instanceof Text) {
    old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  update(old, [...fresh.childNodes]);
  return old;
}

function setAttribute(element, name, value) {
  // The Content-Security-Policy forbids the attribute, but not the object model.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}
