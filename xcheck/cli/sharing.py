"""The commands that hand results on: `export` and `bundle`."""

from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.cli.criteria import criteria_options, max_loss_option
from xcheck.records.errors import note
from xcheck.records.experiment import PRECISIONS


@click.command("export")
@shared.experiment_argument("experiment")
@click.option("--format", type=click.Choice(["csv", "json"]), help="[default: by --output's suffix, else csv]")
@shared.path_option("--output", "Write to this file. [default: standard output]")
@shared.repo_option
def export_command(**options: Any) -> None:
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


@click.command("bundle")
@shared.experiment_argument("a")
@shared.experiment_argument("b")
@click.option("--output", metavar="FILE.zip", type=click.Path(), required=True, help="The bundle to write.")
@click.option("--show", metavar="N|all", default="20", help="How many of the worst frames to pack. [default: 20]")
@click.option("--inputs/--no-inputs", default=True, help="Pack those frames' inputs and thumbnails. [default: yes]")
@click.option("--with-model", is_flag=True, help="Pack the model files of A and B too.")
@click.option("--verify", is_flag=True, help="Pack the verdict of `xcheck verify`, not that of `compare`.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="With --verify: what the port computes in.")
@max_loss_option
@criteria_options
@shared.repo_option
@click.option("--format", "format_", type=click.Choice(shared.TABLE_FORMATS), default="table", help="Of the listing.")
def bundle_command(format_: str, **options: Any) -> int:
    """Pack a comparison into one zip, to send to someone else.

    It holds the report, both records, the worst frames as plain files, and the commands that reproduce the verdict,
    but no local path. The options of `compare` decide that verdict. `xcheck merge FILE.zip` opens it.

    \b
    Examples:
      xcheck bundle reference npu --verify --output case.zip
      xcheck bundle reference npu --baseline accepted --no-inputs --output case.zip
    """
    result = xcheck.bundle(**options)
    shared.emit(xcheck.render(result, format_))
    return result.exit_status
