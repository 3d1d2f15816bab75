"""The dashboard as one file that needs no server: its code, and the answers to the requests that it will make."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import posixpath
import re

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.unwatched.results import UnwatchedRun
from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records.history.files import FileSource
from tb_nanplugin._surfaces.plugin.assets import read_assets
from tb_nanplugin._surfaces.saved_page.answers import Answers

PAGE_BUDGET_BYTES = 40 << 20
CELL_BUDGET_BYTES = 3 << 20
"""Of heat maps and masks; every verdict is there in any case. A cell's is small, since the notebook saves it."""

_RELATIVE_IMPORT = re.compile(r'(?<=\bfrom ")\.{1,2}/[^"]+')
_STYLE_IMPORT = re.compile(r'@import "([^"]+)";')
_VERDICTS_WITHOUT_SCRIPTS = 20


def render_page(logdir: str, budget: int = PAGE_BUDGET_BYTES) -> str:
    """A whole HTML document. It makes no request, and its policy forbids any."""
    return _document(Answers(FileSource(logdir), budget))


def render_cell(logdir: str) -> str:
    """For `_repr_html_`. The frame keeps the notebook's styles and keys apart from the page's."""
    answers = Answers(FileSource(logdir), CELL_BUDGET_BYTES)
    return (
        '<iframe title="NaN report" sandbox="allow-scripts" allow="clipboard-write" '
        f'style="width:100%;height:720px;border:1px solid #8885" srcdoc="{html.escape(_document(answers))}"></iframe>'
        # For viewers that remove frames, as GitHub and an untrusted notebook do.
        f"<details><summary>The verdicts as text</summary>{_verdicts(answers)}</details>"
    )


def _document(answers: Answers) -> str:
    assets = read_assets()
    modules = {f"nan/{path}": _data_url(path, text) for path, text in assets.items() if path.endswith(".js")}
    import_map = json.dumps({"imports": modules})
    start = 'import "nan/saved.js";'
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src data: {_hash(import_map)} {_hash(start)}"
    styles = _STYLE_IMPORT.sub(lambda match: assets[match[1]], assets["style.css"])
    data = json.dumps(answers.by_request, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>NaN report</title>
<style>{styles}</style>
<script type="importmap">{import_map}</script>
<script type="module">{start}</script>
</head>
<body>
<noscript>{_verdicts(answers)}</noscript>
<script type="application/json" id="answers">{data}</script>
</body>
</html>
"""


def _data_url(path: str, module: str) -> str:
    """A module at a data URL can import nothing by a relative path, so its imports go through the map."""
    folder = posixpath.dirname(path)
    mapped = _RELATIVE_IMPORT.sub(lambda match: posixpath.normpath(f"nan/{folder}/{match[0]}"), module)
    return f"data:text/javascript;base64,{base64.b64encode(mapped.encode()).decode()}"


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _verdicts(answers: Answers) -> str:
    runs: list[Run | UnwatchedRun] = [*answers.runs, *answers.unwatched]
    lines = [printable(f"{run.run} [{run.status}]: {run.verdict}") for run in runs]
    if len(lines) > _VERDICTS_WITHOUT_SCRIPTS:
        lines[_VERDICTS_WITHOUT_SCRIPTS:] = [f"and {len(lines) - _VERDICTS_WITHOUT_SCRIPTS:,} more"]
    return "<pre>" + html.escape("\n".join(lines)) + "</pre>"
