/** A run's restarts on one time line. */

import { button, fill, h } from "../dom.js";
import { counted, stepPhrase } from "../model/format.js";
import { selectionOf } from "../model/selection.js";
import { momentPhrase } from "../model/when.js";
import { statusMark } from "./marks.js";
import { lastStepOf, timeLine } from "./time-line.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Attempt } from "../types.js" */

const ABANDONED = "\nAbandoned: a later attempt has run past this failure, so it does not decide the run's status.";

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function attemptsView(store, actions) {
  const element = h("section", { class: "attempts", "aria-label": "Attempts" });
  store.watch(
    (state) => [state.run.value, selectionOf(state).scope?.attempt],
    (state) => {
      const { run, scope } = selectionOf(state);
      const attempts = run?.attempts ?? [];
      element.hidden = attempts.length < 2;
      const lastStep = lastStepOf(attempts);
      const lines = attempts.map((attempt) => {
        const content = [
          statusMark(attempt.status, attempt.origin?.kind),
          h("b", {}, `Attempt ${attempt.attempt}`),
          timeLine(attempt, lastStep),
          h("span", { title: describe(attempt) + (attempt.abandoned ? ABANDONED : "") }, describe(attempt)),
        ];
        return button(content, () => actions.openAttempt(attempt), {
          "aria-pressed": attempt.attempt === scope?.attempt,
          "data-focus": attempt.attempt,
          title: attempt.started && `Started ${new Date(attempt.started * 1000).toLocaleString()}`,
        });
      });
      fill(element, ...lines);
      lines[(scope?.attempt ?? 0) - 1]?.scrollIntoView({ block: "nearest" });
    },
  );
  return element;
}

/** @param {Attempt} attempt */
function describe({ first, last, calls, status, origin, missed, abandoned, hosts }) {
  const steps = calls ? counted(calls, "call") : first === null ? "no step" : stepPhrase([first, last ?? first]);
  const harm = status === "failed" ? "failed" : "recovered from harm";
  const outcome = origin ? `${harm} at ${momentPhrase(origin)}` : status;
  const where = hosts.length ? ` on ${hosts[0]}${hosts.length > 1 ? " and others" : ""}` : "";
  const unread = missed.length
    ? `; ${stepPhrase(missed[0])}${missed.length > 1 ? " and others" : ""} could not be read`
    : "";
  return `${outcome}${abandoned ? ", abandoned" : ""} · ${steps}${where}${unread}`;
}
