"""How much error is noise, and when one set of errors is clearly below another.

The limits are on the yardstick's scale. docs/explain.md gives the measurements behind them.
"""

import numpy as np

from xcheck.records.tensors import Array

EXACT = 1e-4  # float32 arithmetic in another order
ROUNDING = 0.01  # float16 arithmetic
QUANTIZATION = 0.15  # sound 8-bit models
ROUGH_QUANTIZATION = 0.35  # 8-bit models that lose some accuracy
DECISIVE = 0.25  # a share of the error so small that it needs no statistics
FEWEST_TO_CLEAR = 8  # frames; on fewer, a fault may move an 8-bit port no more than its noise does
CONVINCING_T, SUGGESTIVE_T = 4.0, 2.5  # paired t statistics


def noise_limit(is_quantized: bool) -> float:
    return ROUGH_QUANTIZATION if is_quantized else ROUNDING


def beats(ours: Array, theirs: Array, share: float = 0.9, least_t: float = CONVINCING_T) -> bool:
    """Whether our errors are at most `share` of theirs on the same frames, and that by more than chance."""
    if not len(ours) or theirs.mean() <= EXACT or ours.mean() > share * theirs.mean():
        return False
    gains = theirs - ours
    if ours.mean() <= DECISIVE * theirs.mean() and (ours.mean() <= ROUNDING or np.sum(gains > 0) >= 6):
        return True
    return len(gains) >= 8 and bool(gains.mean() * np.sqrt(len(gains)) >= least_t * gains.std(ddof=1))


def outliers(errors: Array, is_quantized: bool = False) -> Array:
    """Which frames are so much worse than the rest that noise does not account for them."""
    return np.asarray(errors > max(10 * float(np.quantile(errors, 0.75)), 1.0 if is_quantized else 2 * ROUNDING))


def tolerance(errors: Array, is_quantized: bool) -> float:
    """The error up to which a frame counts as reproduced, given the errors of a theory that holds."""
    least, most = (QUANTIZATION, 1.5 * ROUGH_QUANTIZATION) if is_quantized else (ROUNDING, DECISIVE)
    return float(np.clip(2.5 * np.median(errors), least, most))
