from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("show")
@shared.experiment_argument("experiment")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> Result:
    """Show how an experiment was made, and how it did.

    EXPERIMENT is a name, 8 or more characters of an id, or tags:a,b.

    \b
    Example:
      xcheck show reference --format json
    """
    return xcheck.show(**options)
