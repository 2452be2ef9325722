"""A reference's noise, configuration by configuration."""

from xcheck.records.calibration import Calibration
from xcheck.records.errors import counted
from xcheck.reports.document import Commands, Document, Headline, Paragraph, Table
from xcheck.reports.words import MISSING, number


def document(result: Calibration) -> Document:
    measures = {name: result.envelope[name].scale.measure for name in result.noise}
    headings = [measure if len(measures) == 1 else f"{name}: {measure}" for name, measure in measures.items()]
    has_classes = result.task == "classification"
    rows = [
        (
            row["configuration"],
            *("did not run" if run.skipped else number(run.distances[name]) for name in measures),
            *[MISSING if run.changed_classes is None else f"{run.changed_classes:,}"] * has_classes,
        )
        for run, row in zip(result.configurations, result.to_rows())
    ]
    noise = ", ".join(f"{number(value)} ({heading})" for heading, value in zip(headings, result.noise.values()))
    floor = "The configurations agree to the outputs' precision, so that precision is the noise."
    return [
        Headline(f"The noise of {result.experiment} is {noise}, over {counted(result.frames, 'frame')}"),
        Table(("configuration", *headings, *["changed classes"] * has_classes), rows),
        Paragraph(floor if result.at_floor else ""),
        Commands(result.next_steps),
    ]
