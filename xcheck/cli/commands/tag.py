from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.experiment import ExperimentList
from xcheck.records.result import Result


@click.command("tag")
@shared.experiment_argument("experiment")
@shared.tags_option("Tags to add.", "--add")
@shared.tags_option("Tags to remove.", "--remove")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> Result:
    """Add or remove an experiment's tags.

    \b
    Example:
      xcheck tag port --add accepted --remove candidate
    """
    experiment = xcheck.tag(**options)
    return ExperimentList((experiment,)) if shared.chosen_format() == "table" else experiment
