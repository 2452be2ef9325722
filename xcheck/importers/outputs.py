"""The options that every importer takes, and which of the reference's outputs each imported one stands for."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xcheck.records.errors import InputError, did_you_mean, some
from xcheck.records.options import Option, as_list
from xcheck.records.tensors import DTYPES, Tensors, TensorSpec, fits

_PER_OUTPUT = (
    Option("dtype", "The type of raw or printed values.", choices=DTYPES),
    Option("byte-order", "Of raw values.", choices=("little", "big")),
    Option("shape", "Of one frame as it is stored, such as 1x10; one axis may be ?.", harmless=True),
    Option(
        "layout", "The stored axis order: nhwc, nchw, or the transposition that undoes it, such as 1,0.", harmless=True
    ),
    Option("scale", "The scale of integer outputs.", float, minimum=1e-30),
    Option("zero-point", "Their zero point.", int),
    Option("print-error", "The error of printed values. [default: half the last digit]", float, minimum=0),
)
PAYLOAD = Option("payload", "Whether integers are values or class ids, best first.", choices=("vector", "top-k"))
COMMON_OPTIONS = (
    *_PER_OUTPUT,
    Option("name.*", "name.THEIRS=OURS renames an output.", harmless=True),
    Option("outputs", "Import only these outputs, as A,B.", harmless=True),
    PAYLOAD,
    Option("order", "Declares that frame n is the nth file of --labels.", choices=("labels",)),
    Option(
        "manifest",
        "The manifest.json from `xcheck inputs`, or none. [default: the one beside the results]",
        harmless=True,
    ),
)
# `scale.boxes=0.1` sets the scale of one output.
OUTPUT_OPTIONS = tuple(dataclasses.replace(option, name=f"{option.name}.*", default=None) for option in _PER_OUTPUT)
_POSITIONAL = re.compile(r"(?:output|out|arr)_?(\d{1,4})", re.IGNORECASE)


def sanitized(name: str) -> str:
    """What is left of a tensor's name once a tool has made a file name of it."""
    return re.sub(r"[\W_]+", "_", name).strip("_").casefold()


class OutputOptions:
    """Call `bind` with the source's names for its outputs; everything else takes one of those."""

    def __init__(self, settings: Mapping[str, Any], reference: Sequence[TensorSpec]) -> None:
        self._settings, self._reference = settings, reference
        self.names: dict[str, str] = {}  # the source's name, to the name to store; only those to import
        self._twins: dict[str, TensorSpec] = {}

    def bind(self, found: Iterable[str]) -> None:
        every = list(found)
        if self.names and self.names.keys() <= set(every):
            return
        self._pair(every)
        aliases = {*every, *self.names.values()}
        wanted = as_list(self._settings.get("outputs"))
        for name in [*wanted, *(key.partition(".")[2] for key in self._settings if self._is_per_output(key))]:
            if name not in aliases:
                raise InputError(
                    f"An option names the output {name}, and the results hold {some(every, 8)}."
                    f"{did_you_mean(name, aliases) or ' Use one of those.'}"
                )
        if wanted:
            self._pair([name for name in every if name in wanted or self.names[name] in wanted])
        if len(set(self.names.values())) < len(self.names):
            raise InputError(f"Two of the outputs {some(self.names)} would get the same name. Check -o name.*.")

    def twin(self, name: str) -> TensorSpec | None:
        return self._twins.get(name)

    def varies(self, name: str) -> bool:
        """Whether an option, or else the reference, gives this output a free axis."""
        twin = self.twin(name)
        return None in (self.shape(name) or (twin.shape if twin else ()))

    def rows(self, outputs: Tensors) -> list[Tensors]:
        """One inference as frames: several, if every output has an axis of that length before the reference's shape."""
        self.bind(outputs)
        wanted = {name: outputs[name] for name in self.names if name in outputs}
        counts = {
            len(values) if values.ndim and (twin := self.twin(name)) and fits(values.shape[1:], twin.shape) else 1
            for name, values in wanted.items()
        }
        if len(counts) != 1 or (count := counts.pop()) < 2:
            return [outputs]
        return [{name: values[row, ...] for name, values in wanted.items()} for row in range(count)]

    def own(self, option: str, name: str) -> Any:
        """The value that was given for this output alone."""
        keys = (f"{option}.{name}", f"{option}.{self.names.get(name)}")
        return next((self._settings[key] for key in keys if key in self._settings), None)

    def get(self, option: str, name: str) -> Any:
        own = self.own(option, name)
        return self._settings.get(option) if own is None else own

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        text = self.get("shape", name)
        if text is None:
            return None
        words = re.split(r"\s*[x,×]\s*", text.strip("()[], ").lower())  # noqa: RUF001
        shape = tuple(int(word) if re.fullmatch(r"[1-9]\d{0,11}", word) else None for word in words)
        if len(shape) > 32 or shape.count(None) > min(1, words.count("?") + words.count("-1")):
            raise InputError(
                f"-o shape={text} is not a shape. Write sizes such as 1x10, with at most one ? among them."
            )
        return shape

    @staticmethod
    def _is_per_output(key: str) -> bool:
        return key.startswith("name.") or any(option.matches(key) for option in OUTPUT_OPTIONS)

    def _pair(self, found: list[str]) -> None:
        called = {name: self._settings.get(f"name.{name}", name) for name in found}
        free, self._twins = {spec.name: spec for spec in self._reference}, {}
        for spelling in (str, sanitized):
            theirs, ours = _unique(called, spelling), _unique({name: name for name in free}, spelling)
            for key in theirs.keys() & ours.keys():
                if theirs[key] not in self._twins:
                    self._twins[theirs[key]] = free.pop(ours[key])
        if not self._twins and len(found) == len(self._reference):
            numbers = [int(match[1]) if (match := _POSITIONAL.fullmatch(name)) else -1 for name in found]
            if len(found) == 1 or sorted(numbers) == list(range(len(found))):
                positions = numbers if len(found) > 1 else [0]
                self._twins = {name: self._reference[position] for name, position in zip(found, positions)}
        self.names = {name: self._twins[name].name if name in self._twins else called[name] for name in found}


def _unique(spelled: Mapping[str, str], spelling: Any) -> dict[str, str]:
    """Each key by its spelling, where no other has the same."""
    groups: dict[str, list[str]] = {}
    for key, text in spelled.items():
        groups.setdefault(spelling(text), []).append(key)
    return {text: keys[0] for text, keys in groups.items() if len(keys) == 1}
