from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("list")
@shared.tags_option("Only experiments that carry all of these tags.")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> Result:
    """List experiments, oldest first.

    \b
    Example:
      xcheck list --tags resnet,int8
    """
    return xcheck.list(**options)
