"""What `explain` returns."""

from __future__ import annotations

import html
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tb_nanplugin._diagnosis.results import Advice, Origin, Status
from tb_nanplugin._diagnosis.wording import KIND_LABELS, explanation_lines, printable
from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF, kind_names
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.model import Mask, Measurement

_COLOURS = {NAN: "#d6336c", POSINF: "#e8890c", NEGINF: "#1c7ed6"}
_LARGEST_CELL, _PICTURE_WIDTH, _PICTURE_HEIGHT = 16, 640, 240


@dataclass(frozen=True, repr=False)
class Explanation:
    """The verdict on one call. Its fields are those of a run in the report."""

    status: Status
    verdict: str
    origin: Origin | None = None
    facts: list[str] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    _measurement: Measurement | None = None
    _debug: Callable[[], bool] | None = None

    def debug(self) -> None:
        """Runs the call again, and opens the debugger at the blamed line. `PYTHONBREAKPOINT` says which debugger."""
        source = self.origin and self.origin.source
        if not (source and self._debug):
            print("There is no op to stop at, since none is blamed.")
        elif not self._debug():
            print(
                f"There is no Python frame to stop in: {printable(source.file)}:{source.line} only built this op, "
                "which ran later in a traced program. Put breakpoint() at that line, and call it without compilation."
            )

    def __repr__(self) -> str:
        return "\n".join([printable(self.verdict), *explanation_lines(self.origin, self.facts, self.advice)])

    def _repr_html_(self) -> str:
        mask = self._measurement and self._measurement.mask
        return f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>{_picture(mask) if mask else ""}'


def _picture(mask: Mask) -> str:
    """The last axis runs across, and all the others down."""
    cells = np.atleast_2d(mask_cells(mask))
    cells = cells.reshape(-1, cells.shape[-1])
    height, width = cells.shape
    paths, legend = list[str](), list[str]()
    for kind, colour in reversed(_COLOURS.items()):
        if squares := "".join(f"M{column} {row}h1v1h-1z" for row, column in np.argwhere(cells & kind).tolist()):
            paths.append(f'<path fill="{colour}" d="{squares}"/>')
            legend.insert(0, f'<span style="color:{colour}">■</span> {KIND_LABELS[kind_names(kind)[0]]}')
    size = (
        f'width="{min(width * _LARGEST_CELL, _PICTURE_WIDTH)}" height="{min(height * _LARGEST_CELL, _PICTURE_HEIGHT)}"'
    )
    pooled = "; each cell stands for a block of values" * (set(mask.pool) - {1} != set())
    return (
        f'<svg role="img" aria-label="The mask of the bad values" {size} viewBox="0 0 {width} {height}" '
        f'preserveAspectRatio="none" shape-rendering="crispEdges" style="background:#8883">{"".join(paths)}</svg>'
        f"<div>{' '.join(legend)}; the last axis runs across{pooled}</div>"
    )
