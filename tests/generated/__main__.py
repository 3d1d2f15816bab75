"""Runs generated programs, and prints each whose verdict is wrong. docs/accuracy.md explains the method."""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.generated.program import FRAMEWORKS, Program, draw
from tests.generated.trial import run_trial, set_up

GRADES = ("right", "unknown", "wrong")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("--framework", choices=FRAMEWORKS)
    parser.add_argument("--seeds", type=_seeds, default="0:20", help="A:B without B, or a list such as 3,17")
    parser.add_argument("--only", choices=("keras", "plain"))
    parser.add_argument("--match", default="", help="run only the programs whose line matches this regular expression")
    parser.add_argument("--results", type=Path, help="append to this file, and pass over the seeds that it holds")
    parser.add_argument("--summary", type=Path, nargs="+", help="print the table of these result files")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="print every program; twice, its report too")
    options = parser.parse_args()
    if options.summary:
        results = [result for path in options.summary for result in _read(path)]
    elif options.framework:
        results = _run(options)
    else:
        parser.error("give --framework or --summary")
    print(_table(results))
    return int(any(result["grade"] == "wrong" for result in results))


def _seeds(text: str) -> list[int]:
    return list(range(*map(int, text.split(":"))) if ":" in text else map(int, text.split(",")))


def _read(path: Path | None) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path and path.exists() else []


def _run(options: argparse.Namespace) -> list[dict]:
    set_up(options.framework)
    results = _read(options.results)
    done = {result["program"] for result in results}
    for program in (draw(options.framework, seed) for seed in options.seeds):
        is_chosen = options.only in (None, "keras" if program.keras else "plain")
        if is_chosen and str(program) not in done and re.search(options.match, str(program)):
            results.append(_try(program, options.verbose))
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    for sentence in sorted({re.sub(r"\d+", "N", each) for result in results for each in result["unchecked"]}):
        print(f"no rule in oracle/sentences.py checks: {sentence}")
    return results


def _try(program: Program, verbosity: int) -> dict:
    started = time.process_time()
    result = {"program": str(program), "driver": program.driver}
    try:
        trial = run_trial(program)
        findings = trial.grade()
        result |= {"grade": findings.grade, "why": findings.false or findings.missing, "unchecked": findings.unchecked}
        report = [trial.run["status"], trial.run["verdict"], *trial.run["facts"], *findings.excuses]
    except Exception:
        result |= {"grade": "wrong", "why": [traceback.format_exc(-3)[-900:]], "unchecked": []}
        report = []
    result["seconds"] = round(time.process_time() - started, 3)
    if verbosity or result["grade"] == "wrong":
        lines = [f"! {why}" for why in result["why"]] + [f"| {line}" for line in report[: None if verbosity > 1 else 2]]
        print(f"{result['grade']}: {program}", *lines, sep="\n    ", flush=True)
    return result


def _table(results: list[dict]) -> str:
    groups = {
        driver: [r for r in results if r["driver"] == driver] for driver in sorted({r["driver"] for r in results})
    }
    lines = ["| | programs | right | unknown | wrong | CPU seconds each |", "|---|---|---|---|---|---|"]
    for name, group in (groups | {"all": results} if results else {}).items():
        grades = Counter(result["grade"] for result in group)
        shares = " | ".join(f"{grades[grade]:,} ({grades[grade] / len(group):.1%})" for grade in GRADES)
        lines.append(f"| {name} | {len(group):,} | {shares} | {sum(r['seconds'] for r in group) / len(group):.2f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
