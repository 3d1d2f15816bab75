/** The selected tensor on each device: what it holds now, and when it first went bad. */

import { button, fill, h, table } from "../dom.js";
import { coverageOf } from "../model/coverage.js";
import { describeSpread, harmlessKindsAt, kindsAt, shortNames } from "../model/devices.js";
import { describeCounts, stepPhrase, stepRange } from "../model/format.js";
import { describeKinds, isHarmful, leadingKind } from "../model/kinds.js";
import { bornAt, selectionOf } from "../model/selection.js";
import { CLASSES, kindsMark, placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Device } from "../types.js" */

const MOST_IN_A_TABLE = 6;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function devicesView(store, actions) {
  const [controls, body] = [h("span"), h("div", { class: "panel-body" })];
  store.watch(
    (state) => [state.devices, state.findings.value, state.choice, state.grid],
    (state) => {
      const { scope, steps, grid, row, column } = selectionOf(state);
      const devices = state.devices.value ?? [];
      const all = {
        class: "quiet",
        "aria-pressed": scope?.device === "",
        title: "The worst of all devices in each cell",
      };
      fill(controls, devices.length > 1 && button("All", () => actions.choose({ device: "" }), all));
      if (!scope || !steps || !devices.length)
        return fill(body, placeholder(state.grid.loading ? state.grid : state.devices, ""));

      const coverage = grid && row ? coverageOf(grid, row, column) : "whole";
      /** @param {Device} device */
      const now = (device) => {
        const kinds = kindsAt(device, steps);
        const finding = state.findings.value?.get(device.device)?.find(({ step }) => step === steps[0]);
        const counts = finding?.counts ?? bornAt(selectionOf(state), device.device)?.counts;
        if (kinds === null) return coverage === "whole" ? "not recorded" : "not read";
        if (!kinds) return coverage === "partial" ? "finite where read" : "finite";
        const exact = steps[0] === steps[1] && counts;
        return exact ? describeCounts(exact, harmlessKindsAt(device, steps[0])) : describeKinds(kinds);
      };
      const focused = body.contains(document.activeElement);
      const stop = devices.find(({ device }) => device === scope.device) ?? devices[0];
      /** @type {Control} */
      const control = (device, content, attributes) =>
        button(content, () => actions.choose({ device: device.device }), {
          "aria-pressed": device.device === scope.device,
          "data-focus": device.device,
          tabindex: device === stop ? 0 : -1,
          ...attributes,
        });
      fill(body, ...(devices.length > MOST_IN_A_TABLE ? chips : rows)(devices, steps, now, control, !grid?.calls));
      if (focused) body.querySelector("button:not([tabindex='-1'])")?.closest("button")?.focus();
    },
  );
  body.addEventListener("keydown", (event) => {
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    actions.moveDevice(event.key === "ArrowUp" || event.key === "ArrowLeft" ? -1 : 1);
  });
  return h("div", { class: "panel devices" }, h("header", {}, h("h2", {}, "Devices"), controls), body);
}

/**
 * @callback Control
 * @param {Device} device
 * @param {import("../dom.js").Child[]} content
 * @param {import("../dom.js").Attributes} attributes
 * @returns {HTMLElement}
 *
 * @callback Layout
 * @param {Device[]} devices
 * @param {[number, number]} steps
 * @param {(device: Device) => string} now
 * @param {Control} control
 * @param {boolean} dated False in inference, which has no steps.
 * @returns {HTMLElement[]}
 */

/** @type {Layout} */
const rows = (devices, steps, now, control, dated) => {
  const cells = devices.map((device) => {
    const kinds = kindsAt(device, steps);
    return [
      control(device, [device.device], { class: "link", title: device.host }),
      h("span", {}, kinds ? kindsMark(kinds) : null, now(device)),
      ...(dated ? [device.first_bad ? stepRange(device.first_bad) : "none seen"] : []),
    ];
  });
  return [table("Devices", dated ? ["Device", "At this step", "First harm"] : ["Device", "Holds"], cells)];
};

/** @type {Layout} */
const chips = (devices, steps, now, control, dated) => {
  const names = shortNames(devices.map(({ device }) => device));
  const buttons = devices.map((device, index) => {
    const seen = kindsAt(device, steps);
    const [kinds, kind] = [seen ?? 0, leadingKind(seen ?? 0)];
    const first = dated && device.first_bad ? `; first harm at ${stepPhrase(device.first_bad)}` : "";
    const label = `${device.device}${device.host ? ` on ${device.host}` : ""}: ${now(device)}${first}`;
    const colour = kind && isHarmful(kinds) ? `bad ${CLASSES[kind]}` : seen === null ? "unread" : null;
    return control(device, [kind && kindsMark(kinds), names[index]], {
      class: colour,
      title: label,
      "aria-label": label,
    });
  });
  return [h("p", { class: "caption" }, dated && describeSpread(devices)), h("div", { class: "chips" }, ...buttons)];
};
