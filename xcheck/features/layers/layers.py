"""`layers`: the first op at which a port goes wrong."""

import dataclasses
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xcheck.engine.capture import Capturer
from xcheck.engine.pairs import stored_pair
from xcheck.engine.replay import borrowed_data
from xcheck.features.layers.executor import CannotRunError, Executor
from xcheck.features.layers.extract import check_folder, specimen, write_specimen
from xcheck.features.layers.pairs import Scope
from xcheck.features.layers.result import LayerReport
from xcheck.features.layers.search import SearchResult, search
from xcheck.features.layers.sides import Side
from xcheck.features.layers.sources import DumpSource, Moved, Source, open_source
from xcheck.features.layers.summary import summarize, swap_sides
from xcheck.judging.pair import Pair
from xcheck.judging.policy import criteria_from
from xcheck.numerics.values import spaced
from xcheck.records.errors import InputError, check_at_least
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.records.frames import Progress
from xcheck.records.tensors import Array
from xcheck.store.repo import Repo
from xcheck.tasks.judge import sample_of
from xcheck.tasks.pairing import pair_outputs

_FRAMES, _FEWEST_FRAMES, _MOST_FRAMES = 8, 2, 256
_CAPTURE_BYTES = 400 * 2**20  # of one side, by default
_REPRODUCED = 1e-3


def layers(
    a: ExperimentRef,
    b: ExperimentRef,
    *,
    task: str | None = None,
    outputs: str | Sequence[str] | None = None,
    pair: Mapping[str, str] | None = None,
    mask: str | None = None,
    extract: PathLike | None = None,
    frames: int | None = None,
    model: PathLike | None = None,
    port_model: PathLike | None = None,
    data: PathLike | None = None,
    port_data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
    progress: Progress | None = None,
) -> LayerReport:
    """Find the first op of B that is wrong. The arguments are the options of `xcheck layers`."""
    check_at_least("--frames", frames, 1)
    if frames and frames > _MOST_FRAMES:
        raise InputError(f"--frames {frames} is above the limit of {_MOST_FRAMES}. A few frames are enough.")
    criteria = criteria_from({"task": task, "outputs": outputs, "pair": pair, "mask": mask})
    destination = check_folder(extract) if extract is not None else None
    with Repo(repo) as store, ExitStack() as stack, np.errstate(all="ignore"):
        reference, port = store.find(a), store.find(b)
        if port_data is None and port.provenance.data == reference.provenance.data:
            port_data = data
        data, port_data = data or borrowed_data(reference, port), port_data or borrowed_data(port, reference)
        first = open_source(store, reference, port, Moved(model, data, "--model", "--data"), allow_code, stack)
        second = open_source(
            store, port, reference, Moved(port_model, port_data, "--port-model", "--port-data"), allow_code, stack
        )
        aligned = stored_pair(
            store, first.experiment, second.experiment, criteria, data=data, allow_code=allow_code, by_number=True
        )
        partners = _output_partners(aligned, first, second)
        in_a, in_b = aligned.join.only(_fitting_frames(aligned, first, second, frames))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xcheck-layers-")))
        own = _load(first, in_a, list(partners) if criteria.outputs else [], folder, stack)
        theirs = _load(second, in_b, list(partners.values()) if criteria.outputs else [], folder, stack)
        is_swapped = own.executor is None and theirs.executor is not None
        yardstick, judged = (theirs, own) if is_swapped else (own, theirs)
        scope = Scope(
            {b: a for a, b in partners.items()} if is_swapped else partners,
            bool(criteria.pair),
            list(aligned.mask(in_a)) if aligned.mask else [],
        )
        outcome = search(
            yardstick.side, judged.side, scope, yardstick.executor, judged.executor, judged.capturer, progress
        )
        report = swap_sides(summarize(outcome)) if is_swapped else summarize(outcome)
        report = _doubted(_doubted(report, reference, own.departure), port, theirs.departure)
        if aligned.is_joined_by_number:
            report = _noted(report, "The sides have no frame name in common, so frames were joined by number.")
        for asked, used in ((reference, first.experiment), (port, second.experiment)):
            if asked.id != used.id:
                report = _noted(report, f"The layers of {asked.label} are from {used.label}, which holds its outputs.")
        if destination:
            report = _extracted(report, outcome, destination, port, is_swapped)
        names = tuple(dict.fromkeys(aligned.a.names(in_a)))
    return dataclasses.replace(report, a=reference.label, b=port.label, frames=names)


@dataclass(frozen=True)
class _Loaded:
    side: Side
    executor: Executor | None
    capturer: Capturer | None = None
    departure: float = 0.0  # of its outputs now from those on record


def _load(source: Source, positions: Array, ends: Sequence[str], folder: Path, stack: ExitStack) -> _Loaded:
    executor = stack.enter_context(closing(Executor(source.graph, folder))) if source.graph else None
    if isinstance(source, DumpSource):
        return _Loaded(source.side(positions, ends, folder), executor)
    capturer = Capturer(source.session, source.graph, list(map(source.pipeline.feeds, positions.tolist())), folder)
    return _Loaded(source.side(capturer, ends), executor, capturer, source.departure(positions))


def _output_partners(pair: Pair, a: Source, b: Source) -> dict[str, str]:
    """By the sides' own names for their tensors. Postprocessing may read any output, so then all count."""
    pairing = pair.outputs
    if any(source.experiment.provenance.postprocess for source in (a, b)):
        raw = (dataclasses.replace(s.experiment, outputs=s.experiment.model_outputs) for s in (a, b))
        pairing = pair_outputs(next(raw), next(raw), dataclasses.replace(pair.criteria, outputs=(), pair=()))
    elif pair.criteria.outputs and pairing.failures:
        raise InputError(pairing.failures[0])
    return {a.tensor_name(own.name): b.tensor_name(theirs.name) for own, theirs in pairing.pairs}


def _fitting_frames(pair: Pair, a: Source, b: Source, count: int | None) -> Array:
    """Places in the join: frames of one shape, that fill whole batches of both models."""
    size = max(a.frame_bytes(), b.frame_bytes(), 1)
    chosen = _telling_frames(pair, count or max(_FEWEST_FRAMES, min(_FRAMES, _CAPTURE_BYTES // size)))
    shapes = [(a.frame_shapes(int(i)), b.frame_shapes(int(j))) for i, j in zip(*pair.join.only(chosen))]
    alike = chosen[[shape == shapes[0] for shape in shapes]]
    batch = math.lcm(a.batch, b.batch)
    return np.resize(alike, math.ceil(len(alike) / batch) * batch)


def _telling_frames(pair: Pair, count: int) -> Array:
    """By turns, a frame whose outputs differ most and one of an even spread: some faults show on few frames."""
    spread = spaced(np.arange(len(pair)), count)
    scanned = np.union1d(sample_of(pair.b, len(pair)), spread)
    try:
        measured = pair.only(scanned).measure()
    except InputError:  # a dump need not hold the outputs that the task reads
        return spread
    worst = np.concatenate([measured.worst(count), np.argsort(-np.nan_to_num(measured.distance), kind="stable")])
    by_turns = np.column_stack([scanned[worst[: len(spread)]], np.concatenate([spread[1::2], spread[::2]])])
    return np.array(list(dict.fromkeys(by_turns.ravel().tolist()))[:count])


def _extracted(
    report: LayerReport, outcome: SearchResult, folder: Path, port: Experiment, is_swapped: bool
) -> LayerReport:
    context = outcome.survey.context
    if report.first_bad is None or outcome.first_bad is None:
        return _noted(report, "There is no bad layer, so nothing was extracted.")
    if context is None:
        return _noted(report, "Nothing was extracted, since there is no model to cut the op from.")
    try:
        found = specimen(context, outcome.first_bad.pair)
    except CannotRunError as error:
        return _noted(report, f"Nothing was extracted, since the expected outputs cannot be computed: {error}.")
    if is_swapped:
        found = dataclasses.replace(found, expected=found.actual, actual=found.expected)
    write_specimen(folder, found, report.first_bad, port, is_ports=is_swapped or context.port_executor is not None)
    return dataclasses.replace(report, extracted=str(folder))


def _doubted(report: LayerReport, experiment: Experiment, departure: float) -> LayerReport:
    """A fault that does not happen again cannot be found."""
    if departure <= _REPRODUCED:
        return report
    note = (
        f"Run again, {experiment.label} does not give the outputs on record ({100 * departure:.3g}% apart): it varies "
        "from run to run, or the machine or the runtime has changed. These layers are those of the new run."
    )
    return dataclasses.replace(_noted(report, note), verdict="unknown" if report.verdict == "sound" else report.verdict)


def _noted(report: LayerReport, note: str) -> LayerReport:
    return dataclasses.replace(report, notes=(*report.notes, note))
