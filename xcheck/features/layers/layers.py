"""`layers`: the first op at which a port goes wrong."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from xcheck.engine.pairs import stored_pair
from xcheck.engine.replay import borrowed_data
from xcheck.features.layers.comparison import compare_layers
from xcheck.features.layers.extract import check_folder
from xcheck.features.layers.result import LayerReport
from xcheck.features.layers.sources import Moved, open_source
from xcheck.judging.policy import criteria_from
from xcheck.records.errors import InputError, check_at_least
from xcheck.records.experiment import ExperimentRef, PathLike
from xcheck.records.frames import Progress
from xcheck.store.repo import Repo

_MOST_FRAMES = 256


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
    with Repo(repo) as store, ExitStack() as stack:
        reference, port = store.find(a), store.find(b)
        if port_data is None and port.provenance.data == reference.provenance.data:
            port_data = data
        data, port_data = data or borrowed_data(reference, port), port_data or borrowed_data(port, reference)
        moved, port_moved = (
            Moved(model, data, "--model", "--data"),
            Moved(port_model, port_data, "--port-model", "--port-data"),
        )
        first = open_source(store, reference, port, moved, allow_code, stack)
        second = open_source(store, port, reference, port_moved, allow_code, stack)
        recorded, aligned = (
            stored_pair(store, *sides, criteria, data=data, allow_code=allow_code, by_number=True)
            for sides in ((reference, port), (first.experiment, second.experiment))
        )
        report = compare_layers(first, second, aligned, recorded, frames=frames, extract=destination, progress=progress)
    for asked, used in ((reference, first.experiment), (port, second.experiment)):
        if asked.id != used.id:
            report = report.noting(f"The layers of {asked.label} are from {used.label}, which holds its outputs.")
    return dataclasses.replace(report, a=reference.label, b=port.label)
