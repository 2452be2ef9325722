"""An accepted port as a yardstick, and what disqualifies one."""

from collections.abc import Iterator

from xcheck.features.compare.soundness import flaws
from xcheck.judging.measurement import NONFINITE, Measurement
from xcheck.judging.pair import Pair, is_constant
from xcheck.judging.signal import Signal
from xcheck.judging.yardstick import BASELINE_MARGIN, Yardstick, comparable, mean_distance
from xcheck.records.errors import InputError, counted
from xcheck.records.evidence import BaselineScore, Gate
from xcheck.records.experiment import Experiment
from xcheck.store.repo import Repo

OWN_BASELINE = "own_baseline"
_LEAST_KEPT_SCORE = 0.5


def baseline_yardstick(store: Repo, pair: Pair, port: Experiment, *, common: bool) -> Yardstick:
    """`pair` is the reference and the accepted port."""
    baseline, measured = pair.b.experiment, pair.measure(noise=True)
    findings, signal = measured.judge.findings, Signal(pair)
    problems = [*pair.failures(common=common), *findings.failures, *_ruin(pair, measured, signal)]
    gates = [
        Gate("baseline_settings", "inconclusive", 1, 0, "max", f"The baseline {baseline.label} is stale. {reason}")
        for reason in (*_other_settings(pair, measured), *_other_reference(store, pair, measured))
    ]
    if baseline.id == port.id:
        detail = f"{port.label} is its own baseline, which it could never fail. Name a port that you have accepted."
        gates.append(Gate(OWN_BASELINE, "inconclusive", 1, 0, "max", detail))
    summary = None
    if measured.noise:
        name = comparable(measured.noise, measured.noise)[0]
        noise = measured.noise[name]
        distance, unrelated = mean_distance(noise.typical), signal.sampled.get(name)
        summary = BaselineScore(
            baseline.label, findings.accuracy[1], noise.scale.measure, distance, unrelated, measured.figures[1]
        )
    return Yardstick(
        source=f"the distance of {baseline.label}",
        margin=BASELINE_MARGIN,
        noise=measured.noise,
        doubts=tuple(f"The baseline {baseline.label} is no sound yardstick. {problem}" for problem in problems),
        gates=tuple(gates),
        flaws=(*findings.gates, *findings.guards),
        summary=summary,
        score=measured.scores[1] if measured.scores else None,
    )


def _ruin(pair: Pair, measured: Measurement, signal: Signal) -> Iterator[str]:
    baseline, scores, change = pair.b.experiment, measured.scores, measured.score_change
    if count := measured.count(NONFINITE):
        yield f"NaN or infinity is in {counted(count, 'frame')}."
    if baseline.status != "complete":
        yield f"It is {baseline.status}."
    if found := list(flaws(baseline, scores[1] if scores else None)):
        yield from found
    elif len(pair) > 1 and is_constant(pair.b, pair.join.in_b) and not is_constant(pair.a, pair.join.in_a):
        yield "It gives the same output for all frames."
    elif contrast := signal.drowned_by(measured.noise):
        yield f"It has {contrast}."
    elif change and change.is_loss and change.port < _LEAST_KEPT_SCORE * change.reference:
        yield f"Its {change.label} is {change.port:.1%}, against {change.reference:.1%} for the reference."


def _other_settings(pair: Pair, measured: Measurement) -> Iterator[str]:
    """A baseline that was fed or decoded otherwise has that in its distance, and would excuse as much in a port."""
    reference, baseline = pair.a.experiment, pair.b.experiment
    ours, theirs = reference.provenance, baseline.provenance
    if not (ours.model and theirs.model):
        return
    change = measured.score_change
    is_as_good = change is not None and not change.is_loss  # then another model just wants its values otherwise
    cure = f"Record it again with --like {reference.label}."
    if ours.hook_hashes.get("preprocess") or theirs.hook_hashes.get("preprocess"):
        differs = ours.hook_hashes.get("preprocess") != theirs.hook_hashes.get("preprocess") and not is_as_good
    else:
        differs = ours.preprocess != theirs.preprocess and _feeds_differ(reference, baseline, is_as_good)
    if differs:
        yield f"Its --preprocess was {theirs.preprocess}, and that of {reference.label} is {ours.preprocess}. {cure}"
    hashes = ours.hook_hashes.get("postprocess"), theirs.hook_hashes.get("postprocess")
    if all(hashes) and hashes[0] != hashes[1] and ours.raw_outputs and _shapes(reference) == _shapes(baseline):
        yield f"Its --postprocess was {theirs.postprocess}, and that of {reference.label} is {ours.postprocess}. {cure}"


def _shapes(experiment: Experiment) -> list[tuple[int | None, ...]]:
    return [spec.shape for spec in experiment.model_outputs]


def _feeds_differ(reference: Experiment, baseline: Experiment, is_as_good: bool) -> bool:
    from xcheck.datasets.preprocess import Preprocess

    ours, theirs = (Preprocess.parse(side.provenance.preprocess) for side in (reference, baseline))
    if ours.geometry != theirs.geometry:
        return True
    if is_as_good and reference.provenance.model_hash != baseline.provenance.model_hash:
        return False
    # A model with an integer input may take the pixels as they are, and normalize them itself.
    takes_bytes = any(
        preprocess.preset == "raw" and any(spec.real_range() for spec in side.provenance.inputs)
        for preprocess, side in ((ours, reference), (theirs, baseline))
    )
    if takes_bytes:
        return ours.normalization.channels != theirs.normalization.channels
    return ours.normalization != theirs.normalization


def _other_reference(store: Repo, pair: Pair, measured: Measurement) -> Iterator[str]:
    reference, made = pair.a.experiment, pair.b.experiment.provenance
    if made.reference_id in (None, reference.id, reference.provenance.reference_id):
        return
    if made.reference_model_hash and made.reference_model_hash in (reference.provenance.model_hash, made.model_hash):
        return
    cure = f"Accept a port of {reference.label}."
    try:
        earlier = store.find(made.reference_id or "")
        accepted = Pair.align(store.reader(earlier), pair.b, pair.criteria, pair.mask)
        noise = accepted.under(task=pair.task.name).measure(noise=True).noise
    except InputError:  # it is gone, or has other outputs
        if made.reference_model_hash and reference.provenance.model_hash:
            yield f"It was recorded against another model than that of {reference.label}. {cure}"
        return
    for then, now in zip(noise.values(), measured.noise.values()):
        before, after = max(mean_distance(then.typical), then.scale.floor), mean_distance(now.typical)
        if not now.scale.last_resort and after > BASELINE_MARGIN * max(before, now.scale.floor):
            yield (
                f"It was recorded against {earlier.label}, from which its mean {now.scale.measure} is {before:.3g}, "
                f"and from {reference.label} that is {after:.3g}. {cure}"
            )
            return
