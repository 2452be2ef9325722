from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("explain")
@shared.experiment_argument("a")
@shared.experiment_argument("b")
@shared.path_option("--model", "Where the reference's model is now, if it has moved.")
@shared.path_option("--port-model", "Where the port's model is now, if it has moved.")
@shared.moved_data_option
@click.option("--rerun/--no-rerun", default=True, help="--no-rerun reads only the stored outputs, and runs no model.")
@shared.allow_code_option
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "html")
def command(**options: Any) -> Result:
    """Name the cause of a mismatch, and its fix.

    A is the reference and B the port. Only B's outputs are needed: the reference is run again under each
    hypothesis, and a cause is confirmed only if it reproduces B on frames that did not choose it.

    \b
    Example:
      xcheck explain reference npu
    """
    with shared.progress_bar("Testing causes") as progress:
        result: Result = xcheck.explain(**options, progress=progress)
    return result
