/** The answer: where the first harmful value came from, the line that made it, the facts, and then the advice. */

import { button, fill, h } from "../dom.js";
import { verdictAsMarkdown } from "../model/markdown.js";
import { mainIncident, runNameOf, selectionOf } from "../model/selection.js";
import { placeholder, statusMark } from "./marks.js";

/** @import { Store } from "../store.js" */
/** @import { Run, Source } from "../types.js" */

const COPIED_MS = 2000;
const CONTEXT_LINES = 2;

/** @param {Store} store */
export function verdictView(store) {
  const element = h("section", { class: "verdict", "aria-label": "Verdict" });
  store.watch(
    (state) => [state.run, state.grid.value?.damage.join(), state.choice.run, state.list.value?.settled],
    (state) => {
      const { run } = selectionOf(state);
      if (!run) return fill(element, placeholder(state.run, ""));
      const origin = mainIncident(run)?.origin;
      const missing = (state.choice.run ?? run.run) !== runNameOf(state);
      const forecasts = run.forecasts.map(({ message }) => message);
      const failed = run.status === "failed";
      // After a failure a forecast is only history.
      const facts = [...run.facts, ...run.recurrences, ...(failed ? forecasts.map((text) => `forecast: ${text}`) : [])];
      const warnings = [
        ...(missing ? [`the link names the run ${state.choice.run}, of which there are no records here`] : []),
        ...(state.list.value?.settled ? [] : ["the files are still being checked for damage"]),
        ...(failed ? [] : forecasts),
        ...(state.grid.value?.damage ?? []).map((fault) => `part of the history is damaged: ${fault}`),
      ];
      const heading = h("h1", {}, statusMark(run.status, origin?.kind), h("span", {}, run.verdict));
      const name = h("p", { class: "run-name" }, h("bdi", {}, run.run), h("span", { class: "status" }, run.status));
      fill(
        element,
        h("header", {}, h("div", {}, name, heading), copyButton(run)),
        explanation(origin?.source ?? null, warnings, facts, run.advice),
      );
    },
  );
  return element;
}

/**
 * @param {Source | null} source
 * @param {string[]} warnings
 * @param {string[]} facts
 * @param {string[]} advice
 */
export function explanation(source, warnings, facts, advice) {
  /**
   * @param {string} label
   * @param {string[]} texts
   */
  const items = (label, texts) =>
    texts.length > 0 && h("ul", { class: `remarks ${label}` }, ...texts.map((text) => remark(label, text)));
  const observed = [items("warning", warnings), items("note", facts)].filter(Boolean);
  const blamed = [source && sourceView(source), items("help", advice)].filter(Boolean);
  const columns = [observed, blamed].filter((parts) => parts.length).map((parts) => h("div", {}, ...parts));
  const attributes = { class: "explanation", tabindex: 0, role: "group", "aria-label": "Explanation" };
  return columns.length > 0 && h("div", { ...attributes, "data-focus": "explanation" }, ...columns);
}

/**
 * @param {string} label
 * @param {string} text Backticks in it mark code.
 */
function remark(label, text) {
  const parts = text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return h("li", {}, h("span", { class: "label" }, label), h("span", {}, ...parts));
}

/** @param {Source} source */
function sourceView({ file, line, code, context, context_line, ...source }) {
  const all = context.length ? context.map((text, i) => ({ text, number: context_line + i })) : [];
  const near = all.filter(({ number, text }) => Math.abs(number - line) <= CONTEXT_LINES && text.trim());
  const shown = near.length ? near : [{ text: code, number: line }];
  const indent = Math.min(...shown.map(({ text }) => text.length - text.trimStart().length));
  const lines = shown.map(({ text, number }) =>
    h(number === line ? "mark" : "span", {}, h("span", { class: "number" }, String(number)), text.slice(indent)),
  );
  const name = file.split(/[/\\]/).slice(-2).join("/");
  const caption = h(
    "figcaption",
    { title: `${file}:${line}` },
    h("b", {}, `${name}:${line}`),
    ` in ${source.function}`,
  );
  return h("figure", { class: "source" }, caption, h("pre", {}, ...lines));
}

/** @param {Run} run */
function copyButton(run) {
  const label = "Copy as Markdown";
  const element = button(
    label,
    async () => {
      element.textContent = (await copy(verdictAsMarkdown(run))) ? "Copied" : "The browser refused";
      element.focus();
      setTimeout(() => element.replaceChildren(label), COPIED_MS);
    },
    { "aria-live": "polite", class: "copy" },
  );
  return element;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // There is no clipboard API over plain HTTP, which is how a remote TensorBoard is usually reached.
    const area = h("textarea", { class: "offscreen" }, text);
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    return copied;
  }
}
