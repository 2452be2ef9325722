from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.errors import note


@click.command("export")
@shared.experiment_argument("experiment")
@click.option("--format", type=click.Choice(["csv", "json"]), help="[default: by --output's suffix, else csv]")
@shared.path_option("--output", "Write to this file. [default: standard output]")
@shared.repo_option
def command(**options: Any) -> None:
    """Write an experiment's frames as CSV or JSON.

    `xcheck import` reads it back, with its repeats. Profiles, calibrations, logs and
    hidden options stay behind.

    \b
    Example:
      xcheck export reference --output reference.csv
    """
    with shared.ignoring_closed_pipe():
        written = xcheck.export(**options)
        if written.path:
            note(xcheck.render(written))
