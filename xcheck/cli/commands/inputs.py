from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared

if TYPE_CHECKING:
    from xcheck.records.device_inputs import DeviceInputs


def _by_input(_context: object, _parameter: object, values: Sequence[str]) -> dict[str, str]:
    """A value without `INPUT=` is for every input."""
    return {name: value for name, _, value in (text.rpartition("=") for text in values)}


def _conversion(flag: str, metavar: str, help: str) -> shared.Decorator:
    return click.option(flag, metavar=f"[INPUT=]{metavar}", multiple=True, callback=_by_input, help=help)


@click.command("inputs")
@shared.experiment_argument("experiment")
@click.argument("folder", type=click.Path())
@click.option(
    "--as",
    "as_format",
    type=click.Choice(["raw", "npy", "c", "original"]),
    default="raw",
    help="Raw tensors, .npy files, C arrays, or copies of the source files. [default: raw]",
)
@_conversion("--layout", "ORDER", "The device's axis order: nhwc, nchw, or a transposition such as 0,2,1.")
@_conversion("--dtype", "TYPE", "The device's type, such as float32, float16 or uint8.")
@_conversion("--scale", "S", "The scale with which to quantize to that type.")
@_conversion("--zero-point", "Z", "Its zero point.")
@click.option("--byte-order", type=click.Choice(["little", "big"]), default="little", help="Of raw files.")
@click.option("--limit", metavar="N", type=int, help="Write only the first N frames.")
@click.option("--replace", is_flag=True, help="Replace what an earlier `xcheck inputs` wrote in FOLDER.")
@shared.moved_data_option
@shared.allow_code_option
@shared.repo_option
@shared.reporting(*shared.TEXT_FORMATS)
def command(**options: Any) -> "DeviceInputs":
    """Write the tensors that an experiment was fed, for a device.

    \b
    Examples:
      xcheck inputs reference device/
      xcheck inputs reference device/ --layout nhwc --dtype uint8 --scale 0.0039215686
    """
    with shared.progress_bar("Writing") as progress:
        return xcheck.inputs(**options, progress=progress)
