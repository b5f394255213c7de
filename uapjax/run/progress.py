"""Progress on the primary host's standard error: a bar in a terminal, and plain lines in a log."""

import sys
import time
from typing import Any

from tqdm import auto, tqdm

from uapjax.backend import hosts

LINE_SECONDS = 30
_LINE_FORMAT = "{desc}: {n:,}/{total:,} {unit}s, {elapsed} so far, {remaining} left{postfix}"


class _LineBar(tqdm):
    """A progress bar that prints a line every `LINE_SECONDS` instead of redrawing itself."""

    print_time: float | None = None  # shared by all bars, so that many short tasks are reported too

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        _LineBar.print_time = _LineBar.print_time or time.monotonic()
        is_due = time.monotonic() - _LineBar.print_time >= LINE_SECONDS
        if is_due and msg is None and self.n > self.initial:  # `close` passes an empty `msg`
            _LineBar.print_time = time.monotonic()
            print(self, file=sys.stderr, flush=True)


def reset_line_timer() -> None:
    """Print no line until `LINE_SECONDS` after the next bar is created."""
    _LineBar.print_time = None


def make_progress_bar(
    total: int, label: str, show_progress: bool, unit: str = "image", initial: int = 0
) -> Any:
    """Return a tqdm progress bar, which prints nothing unless `show_progress`."""
    options = {"total": total, "desc": label, "unit": unit, "initial": initial, "leave": False}
    if not (show_progress and hosts.is_primary()):
        return auto.tqdm(**options, disable=True)
    terminal_bar = auto.tqdm(**options, disable=None)  # disabled without a terminal or a notebook
    if not terminal_bar.disable:
        return terminal_bar
    return _LineBar(**options, bar_format=_LINE_FORMAT, mininterval=0, miniters=0, smoothing=0)
