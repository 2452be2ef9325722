from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.cli.criteria import criteria_options


@click.command("bundle")
@shared.experiment_argument("a")
@shared.experiment_argument("b")
@click.option("--output", metavar="FILE.zip", type=click.Path(), required=True, help="The bundle to write.")
@click.option("--show", metavar="N|all", default="20", help="How many of the worst frames to pack. [default: 20]")
@click.option("--inputs/--no-inputs", default=True, help="Pack those frames' inputs and thumbnails. [default: yes]")
@click.option("--with-model", is_flag=True, help="Pack the model files of A and B too.")
@criteria_options
@shared.repo_option
@click.option("--format", "format_", type=click.Choice(shared.TABLE_FORMATS), default="table", help="Of the listing.")
def command(format_: str, **options: Any) -> int:
    """Pack a comparison into one zip, to send to someone else.

    It holds the report, both records, the worst frames as plain files, and the commands that reproduce the verdict,
    but no local path. The options of `compare` decide that verdict. `xcheck merge FILE.zip` opens it.

    \b
    Examples:
      xcheck bundle reference npu --output case.zip
      xcheck bundle reference npu --baseline accepted --no-inputs --output case.zip
    """
    result = xcheck.bundle(**options)
    shared.emit(xcheck.render(result, format_))
    return result.exit_status
