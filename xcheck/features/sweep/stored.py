"""Sweeps as the repo remembers them, without their files: each cell's newest run and its saved verdict."""

import dataclasses
from collections import defaultdict

from xcheck.features.sweep.cells import last_of_sweep, with_record, with_verdict, without_secrets
from xcheck.features.sweep.jobs import RECEIPT, Receipt, Recorded
from xcheck.features.sweep.result import Cell, Sweep, marked
from xcheck.recording.secrets import Secrets
from xcheck.records.plain import from_plain
from xcheck.store.repo import Repo


def stored_sweeps(store: Repo) -> dict[str, dict[str, Receipt]]:
    """By the name of its file, each sweep's receipts by their experiments' ids."""
    identifiers, sweeps = store.named_with(RECEIPT), defaultdict[str, dict[str, Receipt]](dict)
    bodies = store.attachments(RECEIPT, identifiers)
    for identifier in filter(bodies.__contains__, identifiers):
        receipt = from_plain(Receipt, bodies[identifier])
        sweeps[receipt.file][identifier] = receipt
    return dict(sweeps)


def stored_sweep(store: Repo, file: str, receipts: dict[str, Receipt]) -> Sweep:
    """A complete run without a verdict is a reference. A port whose own is not known stands under the first."""
    cells = [_cell(Recorded(store.find(identifier), receipt)) for identifier, receipt in receipts.items()]
    references = [cell for cell in cells if cell.status == "complete" and not cell.verdict]
    references = references or [Cell("reference", "unavailable")]
    ports: dict[str, list[Cell]] = {reference.name: [] for reference in references}
    for cell in (cell for cell in cells if cell.name not in ports):
        reference = cell.reference if cell.reference in ports else references[0].name
        ports[reference].append(dataclasses.replace(cell, reference=reference))
    marked_ports = tuple(cell for group in ports.values() for cell in marked(group))
    return Sweep(file, marked_ports, tuple(references), str(store.path))


def _cell(recorded: Recorded) -> Cell:
    secrets, saved = Secrets(), last_of_sweep(recorded.experiment)
    experiment = secrets.experiment(recorded.experiment)
    cell = with_record(Cell(experiment.label, "planned", reference=saved.reference if saved else None), recorded)
    return without_secrets(with_verdict(cell, saved) if saved else cell, secrets)
