/** The server's answers (tb_nanplugin/_surfaces/plugin/*_view*.py) and the page's state. Nothing here runs. */

/**
 * @typedef {"nan" | "+inf" | "-inf"} KindName
 * @typedef {"failed" | "recovered" | "benign" | "finite" | "unknown" | "unwatched"} Status
 * @typedef {string | number | boolean | null} Scalar
 * @typedef {{attempt: number, split: string, device: string}} Scope
 * @typedef {{step: number, kind: KindName, tensor: string, device: string, op: string | null, inference: boolean,
 *   batch: number | null}} BriefOrigin
 * @typedef {[first: number, last: number, kind: KindName, unbroken: boolean]} Harm
 * @typedef {{first: number | null, last: number | null, calls?: number | null, abandoned: boolean, harm: Harm[],
 *   missed: [number, number][]}} Span
 */

/**
 * @typedef {object} RunRow
 * @property {string} run
 * @property {Status} status
 * @property {BriefOrigin | null} origin
 * @property {{index: number, text: string} | null} group Of the runs with its origin; the largest has index 0.
 * @property {boolean} too_short Healthy, but it ended before the others failed.
 * @property {boolean} damaged
 * @property {string[]} limits What was not observed, where that makes the status unknown.
 * @property {number | null} overflow_step
 * @property {Span[]} spans
 * @property {Scope | null} opening
 * @property {Record<string, Scalar>} settings Those that vary among the runs.
 * @property {Unwatched} [unwatched]
 *
 * @typedef {object} RunList
 * @property {RunRow[]} runs
 * @property {string[]} separations
 * @property {{key: string}[][]} conditions Of each separation.
 * @property {string | null} no_separation What to say if runs failed and no setting stands out.
 * @property {boolean} settled
 * @property {number} loaded When it came, in milliseconds since 1970.
 */

/**
 * @typedef {object} Unwatched A run that has only stock summaries.
 * @property {string} run
 * @property {"unwatched"} status
 * @property {boolean} loss_failed
 * @property {string} verdict
 * @property {string[]} facts
 * @property {{text: string}[]} advice
 * @property {number | null} first_step
 * @property {number | null} last_step
 * @property {number} scalars
 * @property {number} histograms
 * @property {string[]} damage
 * @property {{tag: string, split: string, type: string, is_loss: boolean, kind: KindName | null, step: number,
 *   step_range: [number, number], last_step: number, lasting: boolean, lasting_from: number | null}[]} series
 * @property {number} series_count
 *
 * @typedef {{runs: Unwatched[], settled: boolean}} UnwatchedList
 */

/**
 * @typedef {{file: string, line: number, function: string, code: string, context: string[], context_line: number}} Source
 * @typedef {Scope & BriefOrigin & {dtype: string, source: Source | null, library_source: Source | null,
 *   caller: Source | null, stack: Source[]}} Origin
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
 * @property {number} spared The kinds in the measurement that did no harm.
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
 *   splits: string[], device: string, origin: BriefOrigin | null, last_heard: number | null}} Attempt
 *
 * @typedef {object} Verdict Of a run, or of one attempt alone.
 * @property {string} run
 * @property {number} [attempt]
 * @property {Status} status
 * @property {string} verdict
 * @property {Origin | null} origin
 * @property {string[]} facts
 * @property {string[]} advice
 * @property {{tensor: string, device: string, step: number, overflow_step: number, message: string}[]} forecasts
 * @property {Record<string, Scalar>} settings
 *
 * @typedef {Verdict & RunDetail} Run
 *
 * @typedef {object} RunDetail
 * @property {{tensor: string, role: string, device: string, kinds: KindName[], first_step: number,
 *   reason: string}[]} harmless
 * @property {number} harmless_count
 * @property {string[]} damage
 * @property {string[]} recurrences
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
 *   limit: number | null, magnitude: "rms" | "max", on_device: boolean}} Row
 *
 * @typedef {object} Grid
 * @property {Row[]} rows In execution order.
 * @property {number[]} first Each column's first step.
 * @property {number[]} last
 * @property {number | null} calls Set where it has no steps, but calls, which all share one column.
 * @property {string} worker Whose worst values the rows show that the selected device does not have. Empty for all.
 * @property {Set<number>} missed The columns with a step that could not be read.
 * @property {number[] | null} inFull How many of each column's steps were read in full, or -1 where that is not known.
 * @property {number} codeOfOne
 * @property {number} codesPerOctave
 * @property {string[]} damage
 */

/**
 * @typedef {[first: number, last: number, kinds: number]} KindSpan
 * @typedef {{device: string, host: string | null, spans: KindSpan[], first_bad: KindSpan | null}} Device
 * @typedef {{key: string, steps: [number, number], magnitudes: [number, number], labels?: string[]}} Departure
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
 * @property {number} [other_attempt]
 */

/**
 * How the page is arranged. The URL holds it too, and it stays from one run to the next.
 * @typedef {object} View
 * @property {boolean} [sweep] The runs take the full width.
 * @property {string} [runs] Their filter.
 * @property {string} [status]
 * @property {string} [sort]
 * @property {boolean} [reversed]
 * @property {boolean} [grouped]
 * @property {string} [x] The settings on the plot's axes.
 * @property {string} [y]
 * @property {string} [tab]
 * @property {string} [tensors] Their filter.
 * @property {string} [phase]
 * @property {boolean} [affected]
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
 * @property {View} view
 * @property {number} reveals Counts the jumps after which the selected cell must be brought into view.
 * @property {boolean} dark
 * @property {number} now In milliseconds since 1970; it moves every few seconds.
 * @property {boolean | null} autoReload Whether TensorBoard reloads by itself, if that is known.
 * @property {Remote<RunList>} list
 * @property {Remote<UnwatchedList>} unwatched
 * @property {Remote<Run>} run
 * @property {Remote<Verdict>} attempt Of the selected attempt, unless the run opens on that.
 * @property {Remote<Grid>} grid
 * @property {Remote<Device[]>} devices
 * @property {Remote<Map<string, Finding[]>>} findings By device.
 * @property {Remote<Verdict>} other
 * @property {Remote<Parting>} parting
 * @property {Remote<Grid>} otherGrid
 */

export {};
