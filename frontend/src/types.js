/** The server's answers (tb_nanplugin/_surfaces/plugin/*_view*.py) and the page's state. Nothing here runs. */

/**
 * @typedef {"nan" | "+inf" | "-inf"} KindName
 * @typedef {"failed" | "recovered" | "benign" | "finite" | "unknown"} Status
 * @typedef {string | number | boolean} Scalar
 * @typedef {{attempt: number, split: string, device: string}} Scope
 * @typedef {{first: number | null, last: number | null, abandoned: boolean, harm: [number, number, KindName][],
 *   missed: [number, number][]}} Span
 */

/**
 * @typedef {object} RunRow
 * @property {string} run
 * @property {Status} status
 * @property {{step: number, kind: KindName, tensor: string, device: string, op: string | null} | null} origin
 * @property {{index: number, text: string} | null} group Of the runs with its origin; the largest has index 0.
 * @property {boolean} too_short Healthy, but it ended before the others failed.
 * @property {boolean} damaged
 * @property {string[]} limits What was not observed, where that makes the status unknown.
 * @property {number | null} overflow_step
 * @property {Span[]} spans
 * @property {Scope | null} opening
 *
 * @typedef {{runs: RunRow[], separations: string[], settled: boolean}} RunList
 */

/**
 * @typedef {{file: string, line: number, function: string, code: string, context: string[], context_line: number}} Source
 * @typedef {Scope & {step: number, kind: KindName, tensor: string, dtype: string, op: string | null,
 *   source: Source | null}} Origin
 * @typedef {{shape: number[], pool: number[], cells: Uint8Array}} Mask
 * @typedef {{counts: Record<KindName, number>, shape: number[], first_index: number[] | null,
 *   mask: Mask | null}} Measurement
 * @typedef {Measurement & {step: number}} Finding
 */

/**
 * @typedef {object} Incident
 * @property {Origin} origin
 * @property {string} key The row of the watched tensor that first showed it.
 * @property {Measurement | null} measurement
 * @property {boolean} of_op The measurement is of the blamed op's result, not of the row's tensor.
 * @property {Record<KindName, number> | null} counts Of the row's tensor.
 * @property {string} verdict
 * @property {number} last_step
 * @property {boolean} lasting
 * @property {boolean} abandoned
 * @property {string[]} facts
 * @property {string[]} advice
 */

/**
 * @typedef {Span & {attempt: number, status: Status, started: number | null, ended: string | null, hosts: string[],
 *   splits: string[], device: string}} Attempt
 *
 * @typedef {object} Run
 * @property {string} run
 * @property {Status} status
 * @property {string} verdict
 * @property {string[]} facts
 * @property {string[]} advice
 * @property {{tensor: string, device: string, step: number, overflow_step: number, message: string}[]} forecasts
 * @property {{tensor: string, role: string, device: string, kinds: KindName[], first_step: number,
 *   reason: string}[]} harmless
 * @property {number} harmless_count
 * @property {string[]} damage
 * @property {string[]} recurrences
 * @property {Record<string, Scalar>} settings
 * @property {Attempt[]} attempts
 * @property {Incident[]} incidents
 * @property {number} incident_count
 * @property {number | null} main Which of the incidents the verdict is about.
 * @property {Scope | null} opening
 */

/**
 * @typedef {object} Cells One for each column. Codes and kinds are both 0 where nothing was recorded.
 * @property {Uint16Array} codes
 * @property {Uint8Array} kinds
 * @property {boolean} [inner] Read only in the steps that were read in full.
 *
 * @typedef {Cells & {key: string, name: string, role: string, phase: string | null, occurrence: number, dtype: string,
 *   limit: number | null, magnitude: "rms" | "max"}} Row
 *
 * @typedef {object} Grid
 * @property {Row[]} rows In execution order.
 * @property {number[]} first Each column's first step.
 * @property {number[]} last
 * @property {Set<number>} missed The columns with a step that could not be read.
 * @property {number[] | null} inFull How many of each column's steps were read in full, or -1 where that is not known.
 * @property {number} codeOfOne
 * @property {number} codesPerOctave
 * @property {string[]} damage
 */

/**
 * @typedef {[first: number, last: number, kinds: number]} KindSpan
 * @typedef {{device: string, host: string | null, spans: KindSpan[], first_bad: KindSpan | null}} Device
 * @typedef {{key: string, steps: [number, number], magnitudes: [number, number]}} Departure
 * @typedef {{text: string, departures: Departure[], renamed: [string, string][], scopes: Scope[] | null}} Parting
 */

/**
 * What the user has chosen, and the URL holds. What is left out follows the run's origin.
 * @typedef {object} Choice
 * @property {string} [run]
 * @property {number} [attempt]
 * @property {string} [split]
 * @property {string} [device] Empty for all of them.
 * @property {string} [tensor] A row's key.
 * @property {number} [step]
 * @property {number} [from] The first step in view.
 * @property {number} [to]
 * @property {string} [other] The run that it is compared with.
 * @property {string} [tab]
 */

/**
 * @template T
 * @typedef {object} Remote
 * @property {T | null} value
 * @property {string | null} error
 * @property {boolean} loading
 * @property {boolean} [standIn] The value answers a similar request, and only keeps the place until this one's comes.
 */

/**
 * @typedef {object} State
 * @property {Choice} choice
 * @property {number} reveals Counts the jumps after which the selected cell must be brought into view.
 * @property {boolean} dark
 * @property {Remote<RunList>} list
 * @property {Remote<Run>} run
 * @property {Remote<Grid>} grid
 * @property {Remote<Device[]>} devices
 * @property {Remote<Map<string, Finding[]>>} findings By device.
 * @property {Remote<Run>} otherRun
 * @property {Remote<Parting>} parting
 * @property {Remote<Grid>} otherGrid
 */

export {};
