/** A run's verdict for a bug report. The user's text goes where Markdown interprets nothing: in code. */

import { mainIncident } from "./selection.js";

/** @import { Run } from "../types.js" */

/** @param {Run} run */
export function verdictAsMarkdown(run) {
  const source = mainIncident(run)?.origin.source;
  const explanation = [
    ...(source ? [`--> ${source.file}:${source.line} in ${source.function}`, `    ${source.code}`] : []),
    ...run.forecasts.map(({ message }) => `warning: ${message}`),
    ...[...run.facts, ...run.recurrences].map((fact) => `note: ${fact}`),
    ...run.advice.map((advice) => `help: ${advice}`),
  ];
  const settings = Object.entries(run.settings).map(([key, value]) => `${key}: ${value}`);
  const parts = [`**NaN report** for ${codeSpan(run.run)}: ${run.status}`, codeBlock([run.verdict, ...explanation])];
  if (settings.length) parts.push("<details><summary>Settings</summary>", codeBlock(settings), "</details>");
  return `${parts.join("\n\n")}\n`;
}

/** @param {string} text */
function codeSpan(text) {
  const fence = fenceFor(text, 1);
  const padding = /^[` ]|[` ]$/.test(text) ? " " : "";
  return fence + padding + oneLine(text) + padding + fence;
}

/** @param {string[]} lines */
function codeBlock(lines) {
  const text = lines.map(oneLine).join("\n");
  const fence = fenceFor(text, 3);
  return `${fence}text\n${text}\n${fence}`;
}

/**
 * More backticks than the text has in a row.
 * @param {string} text
 * @param {number} least
 */
function fenceFor(text, least) {
  return "`".repeat((text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length + 1), least));
}

/**
 * Spells out line breaks, control characters and the marks that reorder text.
 * @param {string} text
 */
function oneLine(text) {
  return text.replace(
    /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}
