"""Durations, always with their unit."""

from xcheck.reports.words import MISSING, number


def duration(value: float | None, unit: str) -> str:
    if value is None:
        return MISSING
    if unit == "cycles":
        return f"{value:,.0f} cycles"
    size = float(f"{abs(value):.3g}")
    return f"{number(value / 1000)} ms" if size >= 1000 else f"{number(round(value, 3) + 0)} us"


def signed(text: str) -> str:
    return text if text.startswith("-") else f"+{text}"


def op_name(name: str, width: int = 48) -> str:
    """Converters' long names differ at their ends, so the middle goes."""
    return name if len(name) <= width else f"{name[: width // 3]}...{name[width // 3 + 3 - width :]}"
