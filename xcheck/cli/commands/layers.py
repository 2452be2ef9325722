from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("layers")
@shared.experiment_argument("a")
@shared.experiment_argument("b")
@shared.path_option("--extract", "Write the bad op here as a model, with inputs and expected outputs.", "FOLDER")
@click.option("--frames", metavar="N", type=int, help="Frames to compare on. [default: 8, fewer for a large model]")
@shared.path_option("--model", "Where A's model is now, if it has moved; or the model that A is a dump of.")
@shared.path_option("--port-model", "The same for B.")
@shared.moved_data_option
@shared.path_option("--port-data", "Where B's data is now, if it is not A's.", "PATH")
@shared.allow_code_option
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "html")
def command(**options: Any) -> Result:
    """Find the first op that is really wrong.

    A is the reference and B the port. Each is a run of an ONNX or TFLite model, or an imported dump of its layers.
    With no bad layer, it ranks the layers that add the most error.

    \b
    Examples:
      xcheck layers reference port
      xcheck layers reference npu-dump --extract bug-report
    """
    result: Result = xcheck.layers(**options)
    return result
