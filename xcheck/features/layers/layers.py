"""`layers`: the first op at which a port goes wrong."""

import dataclasses
import math
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from xcheck.engine.capture import Capturer, PositionalModel
from xcheck.engine.engine import Engine
from xcheck.engine.replay import borrowed_data
from xcheck.features.layers.executor import CannotRunError, Executor
from xcheck.features.layers.extract import check_folder, specimen, write_specimen
from xcheck.features.layers.frames import ChosenFrames, choose_frames
from xcheck.features.layers.result import LayerReport
from xcheck.features.layers.search import SearchResult, search
from xcheck.features.layers.sides import Side
from xcheck.features.layers.sources import DumpSource, Moved, Source, open_source
from xcheck.features.layers.summary import summarize, swap_sides
from xcheck.graphs import Graph
from xcheck.records.errors import InputError, check_at_least
from xcheck.records.experiment import Experiment, ExperimentRef, PathLike
from xcheck.store.repo import Repo

_FRAMES, _FEWEST_FRAMES, _MOST_FRAMES = 8, 2, 256
_CAPTURE_BYTES = 400 * 2**20  # of one side, by default
_REPRODUCED = 1e-3
# Single ops run on the plainest kernels that are still fast.
_PLAIN_OPTIONS = {"onnx": {"optimization": "none"}, "tflite": {"kernels": "builtin"}}


def layers(
    a: ExperimentRef,
    b: ExperimentRef,
    *,
    extract: PathLike | None = None,
    frames: int | None = None,
    model: PathLike | None = None,
    port_model: PathLike | None = None,
    data: PathLike | None = None,
    port_data: PathLike | None = None,
    allow_code: bool = False,
    repo: PathLike | None = None,
) -> LayerReport:
    """Find the first op of B that is wrong. The arguments are the options of `xcheck layers`."""
    check_at_least("--frames", frames, 1)
    if frames and frames > _MOST_FRAMES:
        raise InputError(f"--frames {frames} is above the limit of {_MOST_FRAMES}. A few frames are enough.")
    destination = check_folder(extract) if extract is not None else None
    with Repo(repo) as store, ExitStack() as stack:
        reference, port = store.find(a), store.find(b)
        if port_data is None and port.provenance.data == reference.provenance.data:
            port_data = data
        data, port_data = data or borrowed_data(reference, port), port_data or borrowed_data(port, reference)
        first = open_source(store, reference, Moved(model, data, "--model", "--data"), allow_code)
        second = open_source(store, port, Moved(port_model, port_data, "--port-model", "--port-data"), allow_code)
        chosen = _fitting_frames(store, first, second, frames)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="xcheck-layers-")))
        own, theirs = _load(first, chosen.in_a, folder, stack), _load(second, chosen.in_b, folder, stack)
        is_swapped = own.executor is None and theirs.executor is not None
        yardstick, judged = (theirs, own) if is_swapped else (own, theirs)
        outcome = search(yardstick.side, judged.side, yardstick.executor, judged.executor, judged.capturer)
        report = swap_sides(summarize(outcome)) if is_swapped else summarize(outcome)
        report = _doubted(_doubted(report, reference, own.departure), port, theirs.departure)
        if chosen.by_number:
            report = _noted(report, "The sides have no frame name in common, so frames were joined by number.")
        if destination:
            report = _extracted(report, outcome, destination, port, is_swapped)
    return dataclasses.replace(report, a=reference.label, b=port.label, frames=tuple(dict.fromkeys(chosen.names)))


@dataclass(frozen=True)
class _Loaded:
    side: Side
    executor: Executor | None
    capturer: Capturer | None = None
    departure: float = 0.0  # of its outputs now from those on record


def _load(source: Source, positions: list[int], folder: Path, stack: ExitStack) -> _Loaded:
    executor = stack.enter_context(closing(_executor(source.graph, folder))) if source.graph else None
    if isinstance(source, DumpSource):
        return _Loaded(source.side(positions, folder), executor)
    capturer = source.capturer(positions, folder)
    return _Loaded(source.side(capturer), executor, capturer, source.departure(capturer, positions))


def _executor(graph: Graph, folder: Path) -> Executor:
    engine = Engine.choose(graph.path, options=_PLAIN_OPTIONS[graph.format])
    own_folder = Path(tempfile.mkdtemp(dir=folder))
    return Executor(graph, lambda path: PositionalModel(engine.with_model(path).open()), own_folder)


def _fitting_frames(repo: Repo, a: Source, b: Source, count: int | None) -> ChosenFrames:
    """Frames of one shape, that fill whole batches of both models."""
    size = max(a.frame_bytes(), b.frame_bytes(), 1)
    count = count or max(_FEWEST_FRAMES, min(_FRAMES, _CAPTURE_BYTES // size))
    chosen = choose_frames(repo, a.experiment, b.experiment, count)
    shapes = [(a.frame_shapes(i), b.frame_shapes(j)) for i, j in zip(chosen.in_a, chosen.in_b)]
    alike = [place for place, shape in enumerate(shapes) if shape == shapes[0]]
    batch = math.lcm(a.batch, b.batch)
    return chosen.only([alike[place % len(alike)] for place in range(math.ceil(len(alike) / batch) * batch)])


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
