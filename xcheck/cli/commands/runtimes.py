from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("runtimes")
@click.argument("name", required=False)
@shared.path_option("--python", "Ask this interpreter which runtimes it has.", "INTERPRETER")
@shared.ignored_repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> Result:
    """List the runtimes, or one runtime's options.

    \b
    Example:
      xcheck runtimes litert
    """
    return xcheck.runtimes(**options)
