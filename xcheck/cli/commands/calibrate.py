from typing import Any

import click

import xcheck
from xcheck.cli import criteria, shared
from xcheck.records.result import Result


@click.command("calibrate")
@shared.experiment_argument("experiment")
@criteria.task_option
@criteria.mask_option
@shared.moved_model_option
@shared.moved_data_option
@shared.allow_code_option
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> Result:
    """Measure how much a reference differs from itself.

    Runs it again under every configuration that its runtime holds equally valid, and stores the noise.

    \b
    Example:
      xcheck calibrate reference && xcheck compare reference port --calibrated
    """
    with shared.progress_bar("Calibrating") as progress:
        return xcheck.calibrate(**options, progress=progress)
