"""Plain tensors: errors by element and by channel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from xcheck.tasks.task import Criterion, Metric, Task, score

if TYPE_CHECKING:
    from xcheck.tasks.judge import Judge


class PlainTensors(Task):
    name = "tensor"
    content = "values"
    criteria = (
        Criterion("atol", "an element may differ by atol + rtol * |A| [default: about 1e-5]", decides=("delta",)),
        Criterion("rtol", "see --atol [default: about 1e-3]", decides=("delta",)),
        Criterion("steps", "an element may differ by this many quantization steps more", decides=("delta",)),
    )
    metrics = (
        *map(Metric, ("max_error", "max_error_steps", "mean_error", "rms_error", "bias")),
        Metric("sqnr_db", ("min",), is_signed=True),
        score("cosine", is_signed=True),
        Metric("gain", ("min", "max"), gross=(0.75, 1.33)),
        Metric("channel_sqnr_db", ("min",), is_signed=True),
    )
    takes_mask = True

    def judge(self) -> type[Judge]:
        from xcheck.tasks.tensor.judge import TensorJudge

        return TensorJudge
