"""A color and a short name for each back end."""

from collections.abc import Iterable

from xcheck.records.profile_report import OpTiming
from xcheck.reports.html.blocks import Key

_STYLES = ("a", "b", "c", "d", "e")


class Backends:
    def __init__(self, ops: Iterable[OpTiming]) -> None:
        names = dict.fromkeys(self.name(op) for op in ops)
        self._styles = dict(zip([name for name in names if name], _STYLES))
        self._has_others = len(names) > len(self._styles) > 0

    @staticmethod
    def name(op: OpTiming) -> str:
        return (op.backend or "").removesuffix("ExecutionProvider") or "delegated" * op.delegated

    def style(self, op: OpTiming | None) -> str:
        return self._styles.get(self.name(op) if op else "", "other")

    def legend(self) -> list[Key]:
        return [
            *(Key(style, name) for name, style in self._styles.items()),
            *[Key("other", "other")] * self._has_others,
        ]
