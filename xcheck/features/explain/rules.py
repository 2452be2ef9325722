"""The one test of a cause: evidence in, a standing out. Every limit that decides anything is here.

Errors are means over frames, on a scale where 0 is a match and 1 is the distance between unrelated frames.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from xcheck.numerics.statistics import paired_t, t_limit, two_sample_t
from xcheck.records.tensors import Array


@dataclass(frozen=True)
class Limits:
    exact: float = 1e-4  # what float32 arithmetic in another order leaves
    significance: float = 1e-3  # of the paired test, shared among all that are tested on the same frames
    rival_significance: float = 0.01
    # Shares of the squared error that a cause removes.
    least_share: float = 0.05  # rounded weights mimic a fault that is fainter than this
    major_share: float = 0.5
    dominant_share: float = 0.75  # it halves the error
    decisive_share: float = 0.98
    fewest_frames: int = 4  # on fewer, a cause must be exact
    fewest_to_clear: int = 8  # on fewer, a fault may move a port no more than its noise does
    noise_margin: float = 2.0  # sound ports of one precision are this many times one another's distance
    clear_margin: float = 1.3  # only up to this many times a measured noise is a port confirmed as sound
    outlier_ratio: float = 4.0  # of a garbage frame's error to the upper quartile
    unrelated: float = 0.5  # an error from which a frame has little to do with the reference's
    # Stand-ins, for where no noise can be measured. They never confirm that a port is sound.
    usual_float16: float = 0.005
    usual_int8: float = 0.1


LIMITS = Limits()
Standing = Literal["reproduces", "tied", "explains part", "no nearer"]


@dataclass(frozen=True)
class Evidence:
    """For one fault of a theory, on frames that played no part in choosing it."""

    frames: int
    frames_nearer: int
    error: float  # under the whole theory
    error_without: float  # under the theory without this fault
    error_unexplained: float  # of the port as it is
    t: float  # paired, of the gain, less a sound port's drift towards the same fault
    # The same, once each side may be dulled and biased as quantization leaves a model: only the pattern counts.
    pattern_t: float
    pattern_share: float
    noise: float  # a sound port's error
    surplus_t: float = 0.0  # of the gain, less only what a sound port gains from the same fault
    rival_t: float = math.inf  # of the gain over the best theory with another cause
    rival_is_freer: bool = False  # it has more faults, or more fitted numbers
    may_be_dull: bool = False  # it changes the inputs, and a model gives much the same answer to all that are ruined
    is_second_guess: bool = False  # the theory has another fault, and the records do not tell this one
    is_fitted_to_outputs: bool = False
    fitted_numbers: int = 0
    tests: int = 1

    @property
    def share(self) -> float:
        return share_removed(self.error, self.error_without)


def share_removed(error: float, before: float) -> float:
    return 1 - (error / before) ** 2 if before > 0 else 0.0


def is_noise(error: float, noise: float) -> bool:
    return error <= max(LIMITS.noise_margin * noise, LIMITS.exact)


def is_significant(t: float, frames: int, tests: int = 1) -> bool:
    return frames >= LIMITS.fewest_frames and t >= t_limit(LIMITS.significance / tests, frames)


def is_decisive(evidence: Evidence) -> bool:
    """So little is left that no statistics are needed, even of a fault that shows in few frames."""
    is_exact = evidence.error <= LIMITS.exact
    is_enough = evidence.frames_nearer >= LIMITS.fewest_frames or (is_exact and not _may_be_coincidence(evidence))
    return evidence.share >= LIMITS.decisive_share and evidence.error_without > LIMITS.exact and is_enough


def _may_be_coincidence(evidence: Evidence) -> bool:
    """Among all pairs of faults, some pair fits a frame or two."""
    return evidence.is_second_guess and evidence.frames < LIMITS.fewest_frames


def shows_pattern(evidence: Evidence) -> bool:
    """What the fault does to each frame is in the port. This sees faults that are smaller than the noise."""
    is_large_enough = evidence.pattern_share >= LIMITS.least_share and evidence.share > 0
    return is_large_enough and is_significant(evidence.pattern_t, evidence.frames, evidence.tests)


def removes_most(evidence: Evidence) -> bool:
    """For a fault that does the same to every frame, as a sound port's bias does: so there must be more than noise."""
    is_major = evidence.share >= LIMITS.major_share and not is_noise(evidence.error_without, evidence.noise)
    return is_major and is_significant(evidence.t, evidence.frames, evidence.tests)


def beats_mimicry(evidence: Evidence) -> bool:
    """Rounded weights act a little like any fault, and each fitted number catches a share of that."""
    removed, rest = evidence.error_without**2 - evidence.error**2, max(evidence.noise, evidence.error)
    return removed >= LIMITS.least_share * evidence.fitted_numbers * rest**2 or not evidence.fitted_numbers


def is_needed(evidence: Evidence) -> bool:
    """A second fault, or a fit to the outputs, can describe noise: that has a bias and a gain of its own."""
    if evidence.is_fitted_to_outputs:
        return evidence.share >= LIMITS.dominant_share
    is_large_enough = evidence.share >= LIMITS.major_share or not evidence.fitted_numbers
    is_beyond_noise = evidence.error_without > LIMITS.clear_margin * evidence.noise
    return not evidence.is_second_guess or (is_large_enough and is_beyond_noise)


def is_nearer(evidence: Evidence) -> bool:
    is_shown = shows_pattern(evidence) or removes_most(evidence)
    is_beyond_chance = is_shown and beats_mimicry(evidence) and is_needed(evidence)
    return evidence.error_without > LIMITS.exact and (is_decisive(evidence) or is_beyond_chance)


def is_suspect(evidence: Evidence) -> bool:
    """Too little to accuse a port, and too much to clear it."""
    limit = t_limit(LIMITS.rival_significance, evidence.frames) if evidence.frames >= LIMITS.fewest_frames else math.inf
    has_pattern = evidence.pattern_share >= LIMITS.least_share and evidence.pattern_t >= limit
    is_shown = has_pattern or is_significant(evidence.surplus_t, evidence.frames, evidence.tests)
    return is_shown and evidence.share >= LIMITS.least_share and beats_mimicry(evidence)


def leaves_noise(evidence: Evidence) -> bool:
    is_sliver = share_removed(evidence.error, min(evidence.error_unexplained, 1)) >= LIMITS.decisive_share
    return is_sliver or is_noise(evidence.error, evidence.noise)


def beats_rival(evidence: Evidence) -> bool:
    """The more specific cause wins a tie."""
    limit = t_limit(LIMITS.rival_significance, evidence.frames)
    return evidence.rival_t > -limit if evidence.rival_is_freer else evidence.rival_t >= limit


def beats_dullness(evidence: Evidence) -> bool:
    """One fixed answer for every frame would not do as well."""
    return not evidence.may_be_dull or evidence.error <= LIMITS.exact or shows_pattern(evidence)


def is_cured(
    before: Array, after: Array, least_share: float, has_bad_layer: Callable[[], bool] = lambda: False
) -> bool:
    """Whether a port that was run again with another setting is nearer, frame by frame.

    A fault may show in too few frames for the test. A bad layer then proves that what the setting removes is no noise.
    """
    share = share_removed(float(after.mean()), float(before.mean()))
    if share >= LIMITS.decisive_share or (
        share >= least_share and is_significant(paired_t(before - after), len(after))
    ):
        return True
    return share >= LIMITS.major_share and len(after) >= LIMITS.fewest_to_clear and has_bad_layer()


def stands_out(bad: Array, good: Array, tests: int) -> bool:
    """Whether one group of frames has errors that are far larger than another's, beyond chance."""
    if min(len(bad), len(good)) < 2 or share_removed(float(good.mean()), float(bad.mean())) < LIMITS.major_share:
        return False
    is_apart = bad.min() > LIMITS.outlier_ratio * max(good.max(), LIMITS.exact)
    if is_apart and math.comb(len(bad) + len(good), len(bad)) * LIMITS.rival_significance > 1:
        return True
    return is_significant(two_sample_t(bad, good), min(len(bad), len(good)), tests**2)


def decide(evidence: Evidence) -> Standing:
    if not is_nearer(evidence):
        return "no nearer"
    if not leaves_noise(evidence):
        return "explains part"
    return "reproduces" if beats_rival(evidence) and beats_dullness(evidence) else "tied"
