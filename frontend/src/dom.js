/** Builds elements. Text only ever enters as text nodes and attribute values, so a user's names stay text. */

import { isUnfolded, setUnfolded } from "./folds.js";

/**
 * @typedef {Node | string | false | null | undefined} Child
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes
 */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes] A function is a listener: `onclick` for "click".
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return furnish(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (typeof value === "boolean" && !name.startsWith("aria-")) element.toggleAttribute(name, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, String(value));
  }
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
function present(children) {
  return /** @type {(Node | string)[]} */ (children.filter(Boolean));
}

/**
 * Replaces the children. Focus stays with the control that has the same `data-focus`, and the scroll position with
 * the box that has the same `data-scroll`.
 * @param {Element} container
 * @param {Child[]} children
 */
export function fill(container, ...children) {
  const focused = container.contains(document.activeElement) && document.activeElement?.getAttribute("data-focus");
  const boxes = () => [...container.querySelectorAll(":scope > [data-scroll]")];
  const scrolled = new Map(boxes().map((box) => [box.getAttribute("data-scroll"), box.scrollTop]));
  container.replaceChildren(...present(children));
  for (const box of boxes()) box.scrollTop = scrolled.get(box.getAttribute("data-scroll")) ?? 0;
  const heir = focused && container.querySelector(`[data-focus="${CSS.escape(focused)}"]`);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * @param {Child | Child[]} content
 * @param {() => void} onclick
 * @param {Attributes} [attributes]
 */
export function button(content, onclick, attributes = {}) {
  const name = attributes["aria-label"] ?? (typeof content === "string" ? content : null);
  return h("button", { type: "button", "data-focus": name, onclick, ...attributes }, ...[content].flat());
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export function dropdown(label, options, chosen, choose) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  const onchange = () => choose(select.value);
  const select = h("select", { "aria-label": label, title: label, "data-focus": label, onchange }, ...items);
  return select;
}

/**
 * @param {string} label
 * @param {boolean | undefined} checked
 * @param {(checked: boolean) => void} choose
 */
export function checkbox(label, checked, choose) {
  const onchange = () => choose(!checked);
  return h("label", {}, h("input", { type: "checkbox", checked, "data-focus": label, onchange }), label);
}

/**
 * Enter, the down arrow and Escape leave the box, so that the page's keys work again.
 * @param {string} label
 * @param {(text: string) => void} oninput
 * @param {() => void} onaccept On Enter and the down arrow.
 */
export function searchBox(label, oninput, onaccept) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, spellcheck: "false" });
  input.addEventListener("input", () => oninput(input.value));
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
    event.preventDefault();
    input.blur();
    if (event.key !== "Escape") onaccept();
  });
  return input;
}

/**
 * A part that is folded until the user unfolds it, and then stays so when it is drawn again.
 * @param {string[]} place What it is remembered by.
 * @param {string} summary
 * @param {Child} content
 */
export function foldable(place, summary, content) {
  const ontoggle = () => setUnfolded(element.open, ...place);
  const heading = h("summary", { "data-focus": place.join() }, summary);
  const element = h("details", { open: isUnfolded(...place), ontoggle }, heading, content);
  return element;
}

/**
 * @param {string} label
 * @param {Child[]} headings
 * @param {Child[][]} rows The first cell of each names it.
 */
export function table(label, headings, rows) {
  const head = h("tr", {}, ...headings.map((heading) => h("th", { scope: "col" }, heading)));
  const body = rows.map(([name, ...cells]) =>
    h("tr", {}, h("th", { scope: "row" }, name), ...cells.map((cell) => h("td", {}, cell))),
  );
  return h("table", { class: "facts", "aria-label": label }, h("thead", {}, head), h("tbody", {}, ...body));
}

/**
 * Sizes a canvas for the screen's density, and returns a context that counts in CSS pixels.
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 */
export function freshContext(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  canvas.style.width = `${width}px`;
  canvas.style.height = `${height}px`;
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/**
 * @param {Element} element
 * @param {() => void} react Called in the next frame, so that it may itself change sizes.
 */
export function onResize(element, react) {
  new ResizeObserver(() => requestAnimationFrame(react)).observe(element);
}
