"""Numbers that were printed as text, and how much the printing may have changed them."""

import re
from collections.abc import Sequence

import numpy as np

from xcheck.records.errors import InputError
from xcheck.records.tensors import Array

_NUMBER = re.compile(r"\s*[-+]?(\d*)(\.\d*)?(?:[eE]([-+]?\d{1,3}))?\s*")
_SEPARATORS = str.maketrans("[](){},;|", " " * 9)
_NAN = re.compile(r"[-+]?(nan\(\w*\)|1\.#(qnan|snan|ind)\d*)", re.IGNORECASE)
_DECIMAL_COMMA_SIGN = re.compile(r"(?<!\d)0,\d\d|,0\d|,\d{4}")
_FULL_SAMPLE = 50_000  # after this many numbers, only the first few of each vector are looked at
_THIN_SAMPLE = 4
_LOSSLESS_DIGITS = 15


def split_numbers(text: str) -> list[str]:
    """The words of a printed vector, whatever its brackets and separators."""
    return text.translate(_SEPARATORS).split()


def with_decimal_points(text: str) -> str:
    """`0,25; 0,75` as a device in another locale prints it. Pairs of integers, such as `3,7`, stay as they are."""
    if "." in text or not _DECIMAL_COMMA_SIGN.search(text):
        return text
    words = re.split(r",?[\s;]+", text.strip("[]() \n"))
    is_one_per_word = all(word.count(",") <= 1 for word in words)
    return " ".join(words).replace(",", ".") if is_one_per_word and len(words) > 1 else text


def to_number(word: str) -> float | None:
    try:
        return None if "_" in word else float(word.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan if _NAN.fullmatch(word) else None


class PrintedNumbers:
    """Parses one output's values, and learns their format from all of them, since any one may have lost its zeros."""

    def __init__(self) -> None:
        self.is_rounded = False  # known to be, as a log is; else short numbers such as 0.5 are taken as exact
        self.least_digits = 0  # significant ones, where the writer's format is known
        self._seen = 0
        self._places: set[int] = set()  # of last digits: 4 for 0.1234
        self._digits = 0  # the most significant digits in a number,
        self._places_at_most_digits: set[int] = set()  # and where those numbers end
        self._has_fraction = self._has_exponent = self._keeps_zeros = False

    @property
    def are_integers(self) -> bool:
        return bool(self._places) and not self._has_fraction

    def parse(self, words: Sequence[str], where: str) -> Array:
        try:
            values = np.array(words, np.float64)
        except ValueError:
            numbers = [to_number(word) for word in words]
            if None in numbers:
                word = words[numbers.index(None)]
                raise InputError(
                    f"{where} holds {repr(word[:40]) if word else 'an empty cell'} where a number should be. "
                    "Correct it, or write that frame again."
                ) from None
            values = np.array(numbers, np.float64)
        for word in set(words if self._seen < _FULL_SAMPLE else words[:_THIN_SAMPLE]):
            self._learn(word)
        self._seen += len(words)
        return values

    def errors(self) -> tuple[float, float]:
        """Half of the last printed digit: as an amount, and as a share of the value."""
        if not self._has_fraction or not self._places or self._digits >= _LOSSLESS_DIGITS:
            return 0.0, 0.0
        if self.least_digits:
            return 0.0, 0.5 * 10.0 ** (1 - max(self._digits, self.least_digits))
        absolute = 0.5 * 10.0 ** -max(0, *self._places)
        is_fixed = len(self._places) == 1 and not self._has_exponent
        if not (self.is_rounded or self._digits >= 3 or (is_fixed and self._keeps_zeros) or max(self._places) >= 3):
            return 0.0, 0.0
        if is_fixed or self._places_at_most_digits <= {max(self._places)}:
            return absolute, 0.0
        # As %g prints: larger numbers end sooner. Small ones alone, such as 1e-05, say nothing about the others.
        return absolute, 0.5 * 10.0 ** (1 - self._digits) if self._digits >= 3 or self._keeps_zeros else 0.0

    def _learn(self, word: str) -> None:
        match = _NUMBER.fullmatch(word)
        if not match:
            self._has_fraction = True  # NaN or infinity
            return
        whole, fraction, exponent = match[1], (match[2] or "")[1:], match[3]
        self._has_fraction |= match[2] is not None or exponent is not None
        self._has_exponent |= exponent is not None
        self._keeps_zeros |= len(fraction) > 1 and fraction.endswith("0")
        digits, place = len((whole + fraction).lstrip("0")), len(fraction) - int(exponent or 0)
        self._places.add(place)
        if digits > self._digits:
            self._digits, self._places_at_most_digits = digits, {place}
        elif digits == self._digits > 0:
            self._places_at_most_digits.add(place)
