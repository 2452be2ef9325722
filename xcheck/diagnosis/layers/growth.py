"""The weaker test, for a layer whose op cannot be run: does the error jump?"""

import numpy as np

from xcheck.diagnosis.layers.errors import difference, magnitude, rms
from xcheck.diagnosis.layers.pairs import Pair, Pairs

_JUMP = 5.0  # a healthy op seldom multiplies the error that it is given by more
_FLOAT16_WEIGHTS, _FLOAT32 = 6e-4, 2e-5  # the error of one healthy layer
_INT8_WEIGHTS = 0.02


def jump(pairs: Pairs, pair: Pair, earlier: list[Pair], errors: list[float]) -> float:
    """The error as a multiple of the most that the `errors` of the `earlier` pairs, and rounding, can explain."""
    own, theirs = pairs.a.values(pair.a), pairs.port_values(pair)
    gap, size = rms(difference(theirs, own)), magnitude(own)
    precisions = pairs.a.precision(pair.a), pairs.b.precision(pair.b)
    rounding = max(0.5 * precision.step + precision.epsilon * size for precision in precisions)
    is_same_step = np.isclose(precisions[0].step, precisions[1].step, rtol=1e-3, atol=0)
    if any(p.is_quantized for p in precisions) and not is_same_step:
        rounding = max(rounding, _INT8_WEIGHTS * size)
    # Before a few layers have shown how exact B is, it may have rounded its weights.
    allowed = max(rounding, size * max([_FLOAT16_WEIGHTS if len(earlier) < 2 else _FLOAT32, *errors]))
    if earlier and own.min() >= 0 and own.max() <= 1:
        # Probabilities move by a share of the absolute error of their logits, however large those are.
        allowed = max(allowed, size * errors[-1] * magnitude(pairs.a.values(earlier[-1].a)) / 2)
    return gap / (_JUMP * allowed)
