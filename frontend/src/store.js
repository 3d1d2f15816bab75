/** @import { State } from "./types.js" */

/** The page's one state. Changes made in one task reach the views together. */
export class Store {
  /** @type {(() => void)[]} */
  #listeners = [];
  #due = false;

  /** @param {State} state */
  constructor(state) {
    this.state = state;
  }

  /** @param {Partial<State>} change */
  update(change) {
    this.state = { ...this.state, ...change };
    if (this.#due) return;
    this.#due = true;
    queueMicrotask(() => {
      this.#due = false;
      for (const listener of this.#listeners) listener();
    });
  }

  /**
   * Calls `react` now, and again whenever one of the values that `pick` returns is another.
   * @param {(state: State) => unknown[]} pick
   * @param {(state: State) => void} react
   */
  watch(pick, react) {
    /** @type {unknown[] | null} */
    let seen = null;
    const listener = () => {
      const picked = pick(this.state);
      if (seen && picked.every((value, index) => value === seen?.[index])) return;
      seen = picked;
      try {
        react(this.state);
      } catch (error) {
        reportError(error); // One panel's fault must not blank the others.
      }
    };
    this.#listeners.push(listener);
    listener();
  }
}
