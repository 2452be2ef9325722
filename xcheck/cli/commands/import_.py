from typing import Any

import click

import xcheck
from xcheck.cli import shared


@click.command("import")
@click.argument("path", type=click.Path())
@click.option("--from", "from_format", metavar="FORMAT", help="The format of PATH. [default: detected]")
@shared.key_value_option("-o", "--option", "options", help="An option of the importer.")
@click.option("--attach", metavar="EXP", help="Add a profile to this experiment instead of making a new one.")
@shared.filing_options
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> "xcheck.Experiment":
    """Store results that were computed elsewhere.

    \b
    Example:
      xcheck import outputs.npy --like reference --name npu
    """
    with shared.progress_bar("Importing") as progress:
        return xcheck.import_results(**options, progress=progress)
