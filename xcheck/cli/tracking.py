"""`history` and `ui`."""

from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("history")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=shared.complete_experiment)
@click.option(
    "--against",
    metavar="EXP",
    shell_complete=shared.complete_experiment,
    help="Follow the distance from this experiment. [default: that of each saved verdict]",
)
@click.option("--gate", is_flag=True, help="Exit 1 if a newest point lies in a regression that no note accepts.")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "junit", "html")
def history_command(names: tuple[str, ...], **options: Any) -> Result:
    """Follow each series over time, and find its steps and their causes.

    A series is every experiment that was recorded under one name. NAME may be a pattern.

    \b
    Examples:
      xcheck history
      xcheck history 'nightly/*' --gate
      xcheck history port --against reference
    """
    return xcheck.history(*names, **options)


@click.command("ui")
@click.option("--port", metavar="N", type=int, help="On this machine's loopback. [default: 8765, else any free one]")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@shared.path_option("--output", "Write a static site there, and serve nothing.", "FOLDER")
@shared.repo_option
def ui_command(**options: Any) -> None:
    """Browse the repo in a local, read-only site.

    \b
    Examples:
      xcheck ui
      xcheck ui --output site
    """
    xcheck.ui(**options)
