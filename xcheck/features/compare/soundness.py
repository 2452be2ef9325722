"""Whether a comparison can tell anything: doubts about the reference, and about what the port ran on."""

from collections.abc import Iterator, Mapping

from xcheck.features.compare.calibration import repeat_noise
from xcheck.judging.measurement import Measurement
from xcheck.judging.pair import Pair
from xcheck.judging.signal import Signal
from xcheck.records.errors import counted
from xcheck.records.experiment import Experiment
from xcheck.records.noise import Noise
from xcheck.store.repo import Repo
from xcheck.tasks.score import Score

MOST_CLIPPED, FEWEST_LEVELS = 0.25, 16
_UNSTEADY_SHARE = 0.01  # of the signal; kernels that sum in any order stay far below it, and dropout far above


def doubts(store: Repo, pair: Pair, measured: Measurement) -> Iterator[str]:
    reference, port = pair.a.experiment, pair.b.experiment
    scores = measured.scores
    for flaw in flaws(reference, scores[0] if scores else None):
        yield f"Agreeing with {reference.label} proves nothing. {flaw}"
    kinds = {side.truth.kind for side in (reference, port) if side.truth and side.status == "complete"}
    if scores is None and pair.task.truth in kinds:
        yield "The ground truth gives these frames no score. Record them again, and mend what that warns of."
    if port.provenance.accelerator and port.provenance.accelerated_ops == 0:
        yield (
            f"{port.label} tells nothing about {port.provenance.accelerator}: every op fell back to the CPU. "
            "Check that it supports the model's ops and types."
        )
    for noise in _repeats(store, pair):
        if contrast := Signal(pair).drowned_by(noise, _UNSTEADY_SHARE):
            yield (
                f"{reference.label} is unlike itself, so it is no reference: when repeated, it has {contrast}. "
                "Look for dropout, sampling or leftover state in it."
            )
            break


def flaws(experiment: Experiment, score: Score | None) -> Iterator[str]:
    """What makes a run worthless to measure anything by."""
    if score and score.flaw:
        yield score.flaw
    loss = experiment.provenance.input_loss
    if loss and loss.clipped > MOST_CLIPPED:
        yield f"Its model's input clipped {loss.clipped:.0%} of the values that it was fed. Check its --preprocess."
    elif loss and loss.levels is not None and loss.levels < FEWEST_LEVELS:
        yield f"Its model's input left {counted(loss.levels, 'level')} of an image's 256. Check its --preprocess."


def _repeats(store: Repo, pair: Pair) -> Iterator[Mapping[str, Noise]]:
    """The reference's distance from itself, as `calibrate` and `run --repeat` saw it."""
    reference = pair.a.experiment
    if calibrated := repeat_noise(store, reference, pair.criteria):
        yield calibrated
    if reference.unstable_frames and reference.id != pair.b.experiment.id:
        for repeat in range(1, reference.repeats):
            yield pair.with_port(store.reader(reference, repeat)).measure(noise=True).noise
