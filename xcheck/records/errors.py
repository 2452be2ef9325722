"""Errors and warnings meant for the user. Each message names the thing, the cause and the cure."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Each thread has its own. The CLI listens, which spares every command the import of `logging`.
_note_listener: ContextVar[Callable[[str], None] | None] = ContextVar("note_listener", default=None)
_is_quiet = ContextVar("is_quiet", default=False)


class XcheckError(Exception):
    """Base of every error that xcheck raises on purpose."""

    exit_status = 4


class InputError(XcheckError):
    """Bad usage or bad input: the user can fix it."""

    exit_status = 2


class ToolError(XcheckError):
    """A runtime, a compiler or the machine failed. `log` holds what it printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class ToolTimeoutError(ToolError):
    """A child process was stopped for taking too long."""


class XcheckWarning(UserWarning):
    """Something that the user should know, though the work went on."""


def warn(message: str) -> None:
    if not _is_quiet.get():
        warnings.warn(message, XcheckWarning, stacklevel=3)


def note(message: str) -> None:
    """Say what was done, where nothing is amiss. The CLI prints it; in Python it is an INFO log record."""
    if _is_quiet.get():
        return
    if listener := _note_listener.get():
        listener(message)
    else:
        import logging

        logging.getLogger("xcheck").info(message)


@contextmanager
def notes_to(listener: Callable[[str], None]) -> Iterator[None]:
    token = _note_listener.set(listener)
    try:
        yield
    finally:
        _note_listener.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """Drop xcheck's notes and warnings about work done behind the scenes, in this thread alone."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def missing_package(what: str, package: str) -> InputError:
    import shlex

    return InputError(
        f"{what} needs {package}. Install it with: {shlex.quote(sys.executable)} -m pip install {package}"
    )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest known word; empty if none is near."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def counted(count: int, noun: str) -> str:
    """`1 frame`, `1,000 frames`."""
    plural = "" if count == 1 else "es" if noun.endswith(("s", "x", "ch")) else "s"
    return f"{count:,} {noun}{plural}"


def check_choice(flag: str, value: object, choices: Iterable[str]) -> None:
    known = tuple(choices)
    if value not in known:
        raise InputError(f"{flag} must be one of {', '.join(known)}, not {value!r}.{did_you_mean(str(value), known)}")


def check_at_least(flag: str, value: float | None, lowest: float) -> None:
    if value is not None and not lowest <= value < float("inf"):
        raise InputError(f"{flag} must be a finite number, {lowest:g} or more, not {value}.")


def check_text(what: str, text: str) -> None:
    if not text.strip() or re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{what} {text!r} is blank or is not valid text. Choose another.")
