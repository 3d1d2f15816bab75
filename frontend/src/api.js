/** The server's resources, from TensorBoard or from the answers saved in the page. */

/** @import { Device, Finding, Grid, Parting, Row, Run, RunList, Scope, UnwatchedList, Verdict } from "./types.js" */
/**
 * @typedef {Record<string, string | number>} Query
 * @typedef {(resource: string, query: Query) => Promise<any>} Transport
 * @typedef {{run: string, attempt: number, split: string, tensor: string}} RowQuery
 */

const TRIES_WHILE_GROWING = 3;

/** @type {Transport} */
export async function fetchAnswer(resource, query) {
  // Relative to the frame's <base>, which carries any --path_prefix.
  const response = await fetch(`${resource}?${new URLSearchParams(pairsOf(query))}`).catch(() => {
    throw new Error("TensorBoard does not answer");
  });
  if (!response.ok) throw new Error((await response.text()).slice(0, 300) || `HTTP ${response.status}`);
  return response.json();
}

/**
 * @param {Record<string, unknown>} answers As tb_nanplugin/_surfaces/saved_page/answers.py saves them.
 * @returns {Transport}
 */
export function savedAnswers(answers) {
  const byKey = new Map(Object.entries(answers).map(([key, answer]) => [JSON.stringify(JSON.parse(key)), answer]));
  /** @type {(resource: string, query: Query) => any} */
  const saved = (resource, query) => byKey.get(savedKey(resource, query));
  const opening = (/** @type {string | number} */ run) => saved("run", { run })?.opening?.attempt;

  /** @param {Query} query */
  async function parting({ run, other, attempt = opening(run), other_attempt = opening(other) }) {
    const bundle = saved("partings", { run, attempt });
    const lines = bundle ? new TextDecoder().decode(await inflate(bundle)).split("\n") : [];
    const pairs = lines.filter(Boolean).map((line) => JSON.parse(line));
    return pairs.find(([name, number]) => name === other && number === Number(other_attempt))?.[2];
  }

  return async (resource, query) => {
    const answer = resource === "parting" ? await parting(query) : saved(resource, query);
    if (!answer) throw new Error("this was left out to keep the file small; TensorBoard shows it");
    return answer;
  };
}

/**
 * @param {string} resource
 * @param {Query} query
 */
function savedKey(resource, query) {
  return JSON.stringify([resource, ...pairsOf(query).sort(([a], [b]) => (a < b ? -1 : 1))]);
}

/** @param {Query} query */
function pairsOf(query) {
  return Object.entries(query).map(([name, value]) => [name, String(value)]);
}

export class Api {
  #ask;
  /** @type {Promise<any[]> | null} */
  #ahead = null;

  /** @param {Transport} transport */
  constructor(transport) {
    this.#ask = transport;
  }

  /** Sends the request that the next call of `runs` would. */
  askAhead() {
    this.#ahead = this.#pages("runs", {});
    this.#ahead.catch(() => {}); // That call reports it.
  }

  /** @returns {Promise<RunList>} */
  async runs() {
    const answer = this.#ahead ?? this.#pages("runs", {});
    this.#ahead = null;
    const pages = await answer;
    return { ...pages[0], runs: pages.flatMap((page) => page.runs), loaded: Date.now() };
  }

  /** @returns {Promise<UnwatchedList>} */
  async unwatched() {
    const pages = await this.#pages("unwatched", {});
    return { ...pages[0], runs: pages.flatMap((page) => page.runs) };
  }

  /**
   * Of one attempt alone or, if none is named, of the run.
   * @param {{run: string, attempt?: number}} query
   * @returns {Promise<Verdict>}
   */
  verdict({ run, attempt }) {
    return attempt === undefined ? this.#ask("run", { run }) : this.#ask("attempt", { run, attempt });
  }

  /**
   * @param {{run: string}} query
   * @returns {Promise<Run>}
   */
  async run(query) {
    const run = await this.#ask("run", query);
    const incidents = run.incidents.map(async (/** @type {any} */ incident) => ({
      ...incident,
      measurement: incident.measurement && (await withMask(incident.measurement)),
    }));
    return { ...run, incidents: await Promise.all(incidents) };
  }

  /**
   * @param {Scope & {run: string}} query
   * @returns {Promise<Grid>}
   */
  async grid(query) {
    for (let tries = 0; tries < TRIES_WHILE_GROWING; tries++) {
      const pages = await this.#pages("grid", query);
      const { version, first, last, missed, in_full, code_of_one, codes_per_octave, damage, worker, calls } = pages[0];
      if (pages.some((page) => page.version !== version)) continue;
      const rows = (await Promise.all(pages.map(rowsOf))).flat();
      const coverage = { missed: new Set(missed), inFull: in_full };
      const coding = { codeOfOne: code_of_one, codesPerOctave: codes_per_octave };
      return { rows, first, last, worker, calls, ...coverage, ...coding, damage };
    }
    throw new Error("the run kept changing while it was read");
  }

  /**
   * @param {RowQuery} query
   * @returns {Promise<Device[]>}
   */
  async devices(query) {
    return (await this.#ask("devices", query)).devices;
  }

  /**
   * @param {RowQuery & {devices: string[]}} query
   * @returns {Promise<Map<string, Finding[]>>}
   */
  async findings({ devices, ...query }) {
    const answers = await Promise.all(devices.map((device) => this.#ask("findings", { ...query, device })));
    const findings = await Promise.all(answers.map((answer) => Promise.all(answer.findings.map(withMask))));
    return new Map(devices.map((device, index) => [device, findings[index]]));
  }

  /**
   * @param {{run: string, other: string, attempt?: number, other_attempt?: number}} query
   * @returns {Promise<Parting>}
   */
  parting({ attempt, other_attempt, ...runs }) {
    return this.#ask("parting", { ...runs, ...(attempt && { attempt }), ...(other_attempt && { other_attempt }) });
  }

  /**
   * @param {string} resource
   * @param {Query} query
   */
  async #pages(resource, query) {
    const first = await this.#ask(resource, query);
    const rest = Array.from({ length: first.pages - 1 }, (_, i) => this.#ask(resource, { ...query, page: i + 1 }));
    return [first, ...(await Promise.all(rest))];
  }
}

/**
 * @param {{rows: Omit<Row, "codes" | "kinds">[], first: number[], cells: string}} page
 * @returns {Promise<Row[]>}
 */
async function rowsOf({ rows, first, cells }) {
  const planes = await inflate(cells);
  const size = rows.length * first.length;
  const codes = new Uint16Array(size);
  for (let cell = 0; cell < size; cell++) codes[cell] = (planes[cell] << 8) | planes[size + cell];
  const kinds = planes.slice(2 * size);
  return rows.map((row, index) => {
    const [start, stop] = [index * first.length, (index + 1) * first.length];
    return { ...row, codes: codes.subarray(start, stop), kinds: kinds.subarray(start, stop) };
  });
}

/** @param {any} measurement */
async function withMask({ mask, ...measurement }) {
  return { ...measurement, mask: mask && { ...mask, cells: await inflate(mask.cells) } };
}

/** @param {string} base64 */
async function inflate(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new ReadableStream({
    start(controller) {
      controller.enqueue(bytes);
      controller.close();
    },
  });
  return new Uint8Array(await new Response(stream.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}
