/** The answer: where the first harmful value came from, the line that made it, the facts, and then the advice. */

import { button, fill, h } from "../dom.js";
import { age } from "../model/format.js";
import { verdictAsMarkdown } from "../model/markdown.js";
import { mentionsIn } from "../model/mentions.js";
import { rosterOf } from "../model/runs.js";
import { listedRunOf, runNameOf, selectionOf } from "../model/selection.js";
import { verdictOf, warningsOf } from "../model/verdict.js";
import { explanation } from "./explanation.js";
import { placeholder, runMark, statusMark, statusPill } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Child } from "../dom.js" */
/** @import { Store } from "../store.js" */
/** @import { State, Verdict } from "../types.js" */

const COPIED_MS = 2000;
const LONG_HEADLINE = 100;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function verdictView(store, actions) {
  const element = h("section", { class: "verdict", "aria-label": "Verdict" });
  const heard = h("span", { class: "heard" });
  store.watch(
    (state) => [
      state.run,
      state.attempt,
      state.grid.value,
      selectionOf(state).scope?.attempt,
      rosterOf(state),
      runNameOf(state),
      warningsOf(state).join(),
    ],
    (state) => {
      const [verdict, { run, scope }] = [verdictOf(state), selectionOf(state)];
      if (!verdict) return fill(element, placeholder(run ? state.attempt : state.run, ""));
      const [{ status, origin }, listed] = [verdict, listedRunOf(state)];
      const forecasts = verdict.forecasts.map(({ message }) => message);
      // After a failure a forecast is only history.
      const facts = [...verdict.facts, ...(status === "failed" ? forecasts.map((text) => `forecast: ${text}`) : [])];
      const warnings = [...warningsOf(state), ...(status === "failed" ? [] : forecasts)];
      const attempts = run?.attempts.length ?? 0;
      const name = h(
        "p",
        { class: "run-name" },
        h("span", { class: "keep-end", title: verdict.run }, h("bdi", {}, rosterOf(state).labelOf(verdict.run))),
        attempts > 1 && h("span", {}, `attempt ${scope?.attempt} of ${attempts}`),
        statusPill(status),
        heard,
      );
      // A headline that begins with the user's name for something must keep its case.
      const classes = [verdict.verdict.length > LONG_HEADLINE && "long", status !== "unwatched" && "sentence"];
      const heading = h(
        "h1",
        { class: classes.filter(Boolean).join(" ") },
        listed?.unwatched ? runMark(listed) : statusMark(status, origin?.kind),
        h("span", {}, verdict.verdict),
      );
      fill(
        element,
        h("header", {}, name, copyButton(verdict), heading),
        explanation({ ...verdict, warnings, facts }, (text) => linked(text, state, actions)),
      );
    },
  );
  store.watch(
    (state) => [state.run.value, selectionOf(state).scope?.attempt, state.now],
    (state) => {
      const { run, scope } = selectionOf(state);
      const attempt = scope && run?.attempts[scope.attempt - 1];
      const time = attempt && !attempt.ended && attempt.last_heard ? attempt.last_heard * 1000 : null;
      heard.title = time ? `${new Date(time).toLocaleString()}. It may still run, or it may have been killed.` : "";
      fill(heard, time !== null && `no end recorded; last record ${age(state.now - time)}`);
    },
  );
  return element;
}

/**
 * @param {string} note
 * @param {State} state
 * @param {Actions} actions
 * @returns {Child[]}
 */
function linked(note, state, actions) {
  const { run, grid } = selectionOf(state);
  /** @type {(text: string, follow: () => void) => HTMLElement} An anchor, since a button cannot break across lines. */
  const link = (text, follow) => {
    /** @param {Event} event */
    const onclick = (event) => {
      event.preventDefault();
      follow();
    };
    return h("a", { href: "#", onclick, "data-focus": `${text} in ${note}` }, text);
  };
  const attempt = Number(note.match(/\battempt (\d+)/)?.[1]);
  const other = run?.incidents.find(
    ({ verdict, origin }) => note.endsWith(verdict) && (!attempt || origin.attempt === attempt),
  );
  if (other) return [note.slice(0, -other.verdict.length), link(other.verdict, () => actions.openIncident(other))];
  if (!grid || attempt) return [note]; // The heat map may be another attempt's.
  return mentionsIn(note, grid).map(({ text, row, step }) => {
    if (row) return link(text, () => actions.goToTensor(row.key));
    return step === undefined ? text : link(text, () => actions.jump({ step }));
  });
}

/** @param {Verdict} verdict */
function copyButton(verdict) {
  const label = "Copy as Markdown";
  const element = button(
    label,
    async () => {
      const focused = element.matches(":focus-visible");
      element.textContent = (await copy(verdictAsMarkdown(verdict))) ? "Copied" : "Could not copy";
      if (focused) element.focus();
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
