"""What a trial of one layer is given, and what it finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xcheck.diagnosis.layers.executor import Executor
from xcheck.diagnosis.layers.pairs import Pairs
from xcheck.graphs import Op
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Context:
    pairs: Pairs
    executor: Executor
    port_executor: Executor | None
    leeway: Mapping[str, float] = field(default_factory=dict)
    is_quantized_dump: bool = False
    slack: float = 0.0  # a further share of each value, where scales were fitted


@dataclass(frozen=True)
class Changed:
    """A constant of B that is not A's, and accounts for B's output."""

    op_a: Op
    op_b: Op
    role: str
    gap: float


@dataclass(frozen=True)
class Residue:
    """Arrays hold a root mean square for each channel."""

    added: float
    inherited: float
    excess: Array  # of what is left once the rounding of the output is taken off
    floor: float  # an excess too small to mean anything
    unrounded: float = 0.0  # the residual's root mean square, less what rounding the output adds
    noise: Array | float = 0.0  # from rounding that B is known to do out of sight
    # What the output would move by, if B held the weights that we cannot see in these ways.
    float16: Array | None = None
    int8_by_channel: Array | None = None
    int8: Array | None = None
    changed: Changed | None = None
    clipped: float = 0.0  # the share of the signal that B's range cuts off
    coarseness: float = 0.0  # and that its step rounds away
    grid: str | None = None  # where both sides are quantized, B's is the same as A's, better, or other
    is_finite: bool = True
