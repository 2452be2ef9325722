"""The outputs by the task's own measure: whether the layers account for them, and whether they are ruined."""

import functools

import numpy as np

from xcheck.engine.pipeline import stack_frames
from xcheck.features.layers.executor import CannotRunError
from xcheck.features.layers.likeness import SAME
from xcheck.features.layers.limits import DRIFT, LEAST_RUIN
from xcheck.features.layers.sides import origin
from xcheck.features.layers.sources import LiveSource, Source
from xcheck.features.layers.survey import Survey
from xcheck.judging.pair import Pair
from xcheck.judging.signal import Signal
from xcheck.judging.yardstick import comparable, mean_distance
from xcheck.recording.recording import record_like
from xcheck.records.errors import InputError, quietly
from xcheck.records.frames import FrameBatch
from xcheck.records.noise import Noise
from xcheck.records.tensors import Array, Tensors
from xcheck.store.repo import Repo
from xcheck.tasks.judge import sample_of

_FEWEST_FRAMES = 4  # fewer may be alike by chance, and so have no signal


class Outputs:
    """`positions` are the frames of A that the survey saw."""

    def __init__(self, recorded: Pair, survey: Survey, a: Source, b: Source, positions: Array) -> None:
        self._recorded, self._survey, self._a, self._b, self._positions = recorded, survey, a, b, positions

    def unaccounted(self) -> str | None:
        """Why the port may be wrong after its last compared layer, or in another run than the one that was dumped."""
        if self._are_layers():
            return None
        found = _noise(self._recorded.only(np.isin(self._recorded.join.in_a, self._positions)))
        for name in comparable(found, self._implied):
            if name in self._implied:
                distance, implied = (mean_distance(noise[name].typical) for noise in (found, self._implied))
                if distance > DRIFT * implied + found[name].scale.floor:
                    return (
                        f"The outputs differ by more than the layers account for: a mean {found[name].scale.measure} "
                        f"of {distance:.3g}, against {implied:.3g}. Suspect what follows the last compared layer, "
                        "such as the order of the outputs, integer ops or postprocessing."
                    )
        return None

    def ruin(self) -> str | None:
        """How far off the port is, if that is about as far as an answer to another frame."""
        pair = self._recorded
        if len(pair.a) < _FEWEST_FRAMES or self._survey.output_error() < LEAST_RUIN:
            return None
        noise = _noise(pair.only(sample_of(pair.b, len(pair)))) or self._implied
        contrast = Signal(pair.with_port(pair.a.twin())).drowned_by(noise)
        return str(contrast) if contrast else None

    def _are_layers(self) -> bool:
        """Whether each output on record is a tensor that was compared with its partner, as it stands."""
        a, b, pairs = self._a, self._b, self._survey.pairs
        if not isinstance(a, LiveSource) or not isinstance(b, LiveSource):
            return False
        ends = [(pairs.a.point_of(own), pairs.b.point_of(theirs)) for own, theirs in pairs.scope.partners.items()]
        are_paired = all(p and p in pairs and pairs[p].b is q and pairs[p].layout.name == SAME for p, q in ends)
        return are_paired and a.experiment.provenance.postprocess == b.experiment.provenance.postprocess

    @functools.cached_property
    def _implied(self) -> dict[str, Noise]:
        """The distances of a port that has B's layers, and from there on does all that A does."""
        if not isinstance(self._a, LiveSource):
            return {}
        pair = self._recorded
        try:
            with Repo.scratch() as scratch, quietly():
                frames = dict(zip(pair.a.names(self._positions), self._finished(self._a)))
                batch = FrameBatch(list(frames), stack_frames(list(frames.values()), list(frames)))
                return _noise(pair.with_port(record_like(scratch, [batch], (), pair.a.experiment)))
        except (CannotRunError, InputError):
            return {}

    def _finished(self, source: LiveSource) -> list[Tensors]:
        context, pairs, graph = self._survey.context, self._survey.pairs, source.graph
        assert context is not None
        frames: list[Tensors] = [{} for _ in self._positions]
        for spec in source.session.outputs:
            name = origin(graph, source.tensor_name(spec.name))
            if pairs.a.ends and source.tensor_name(spec.name) not in pairs.a.ends:
                continue
            point = pairs.a.by_name.get(name)
            if point is not None and point in pairs:
                runs = list(pairs.arranged(pairs[point]))
            else:
                span = pairs.a.span_to(name, pairs)
                runs = [found[name] for found in context.executor.run_each(span.ops, pairs.forced(span))]
            rows = (row for run in runs for row in (run if run.shape[:1] == (source.batch,) else [run]))
            for frame, row in zip(frames, rows):
                frame[spec.name] = np.asarray(row)
        postprocess = source.pipeline.postprocess
        names = self._recorded.a.names(self._positions)
        return [postprocess(frame, {}, name) for frame, name in zip(frames, names)] if postprocess else frames


def _noise(pair: Pair) -> dict[str, Noise]:
    try:
        noise = pair.measure(noise=True).noise if len(pair) else {}
    except InputError:  # a dump need not hold the outputs that the task reads
        return {}
    return {name: found for name, found in noise.items() if np.isfinite(found.typical).any()}
