/** A run's verdict for a bug report. The user's text goes where Markdown interprets nothing: in code. */

import { blamedLines } from "./verdict.js";

/** @import { Source, Verdict } from "../types.js" */

/** @param {Verdict} run */
export function verdictAsMarkdown(run) {
  /** @param {Source} frame */
  const frameLines = ({ file, line, function: name, code }) => [`--> ${file}:${line} in ${name}`, `    ${code}`];
  const blamed = blamedLines(run.origin);
  const stack = run.origin?.stack ?? [];
  const explanation = [
    ...blamed.flatMap(frameLines),
    ...run.forecasts.map(({ message }) => `warning: ${message}`),
    ...run.facts.map((fact) => `note: ${fact}`),
    ...run.advice.map((advice) => `help: ${advice}`),
  ];
  const settings = Object.entries(run.settings).map(([key, value]) => `${key}: ${value}`);
  const subject = codeSpan(run.run) + (run.attempt ? `, attempt ${run.attempt}` : "");
  const parts = [`**NaN report** for ${subject}: ${run.status}`, codeBlock([run.verdict, ...explanation])];
  if (stack.length > blamed.length) {
    parts.push("<details><summary>Stack</summary>", codeBlock(stack.flatMap(frameLines)), "</details>");
  }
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
