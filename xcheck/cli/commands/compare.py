import sys
from collections.abc import Sequence
from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.cli.criteria import criteria_options
from xcheck.records.errors import note

_SHOWN = {"table": 5, "markdown": 10, "csv": "all", "html": 200}


@click.command("compare")
@shared.experiment_argument("a", required=False)
@shared.experiment_argument("b", required=False)
@shared.tags_option("Instead of A and B: compare the two experiments that carry these tags.")
@criteria_options
@click.option("--show", metavar="N|all", help="Flagged frames to show. [default: 5 in a table, 20 in JSON, all in CSV]")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "junit", "html")
def command(show: str | None, **options: Any) -> "xcheck.Comparison":
    """Judge the port B against the reference A.

    Exits 0 for pass, 1 for fail and 3 for inconclusive.

    \b
    Examples:
      xcheck compare reference port --delta 0.01
      xcheck compare reference port --baseline accepted --output report.html
    """
    is_interactive = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    shown: Any = show or _SHOWN.get(shared.chosen_format(), 20)
    result = xcheck.compare(**options, show=shown, pick=_pick if is_interactive else None)
    if shared.chosen_format() == "csv":  # its rows are frames, so the verdict has no place in it
        from xcheck.reports.views.comparison import headline

        note(f"{result.verdict.upper()}  {headline(result)}")
        for reason in result.reasons:
            note(f"- {reason}")
    return result


def _pick(experiments: Sequence["xcheck.Experiment"]) -> tuple["xcheck.Experiment", "xcheck.Experiment"]:
    from xcheck.reports.words import printable

    for number, experiment in enumerate(experiments, 1):
        line = f"{number:>3}  {experiment.label}  ({experiment.provenance.runtime}; tags {','.join(experiment.tags)})"
        click.echo(printable(line), err=True)
    choices = click.IntRange(1, len(experiments))
    a = click.prompt("The reference", type=choices, default=1, err=True)
    b = click.prompt("The port", type=choices, default=2 if a == 1 else 1, err=True)
    return experiments[a - 1], experiments[b - 1]
