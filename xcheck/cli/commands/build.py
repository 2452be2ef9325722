from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.cli.stage_arguments import ChainCommand

if TYPE_CHECKING:
    from xcheck.records.result import Result


@click.command("build", cls=ChainCommand)
@click.argument("input", metavar="INPUT STAGE [STAGE_OPTIONS] [STAGE ...] [-- SCRIPT_ARGS]", type=click.Path())
@shared.path_option("--save-model", "Copy the result here, with its side files and its lineage.", "PATH")
@shared.path_option("--cache-dir", "[default: $XCHECK_CACHE, else ~/.cache/xcheck]", "DIR")
@shared.path_option("--python", "The interpreter or environment that has the stages' toolchain.", "INTERPRETER")
@shared.path_option("--data", "Frames to calibrate on and to check with, as for `xcheck run`.", "PATH")
@click.option("--preprocess", metavar="SPEC", help="How those frames become inputs, as for `xcheck run`.")
@click.option("--check", is_flag=True, help="Compare after every stage, and name the first that hurts.")
@click.option("--check-frames", metavar="N", type=int, default=200, help="The most frames to check on. [default: 200]")
@click.option("--check-limit", metavar="X", type=float, help="The relative error that a lossy stage may add.")
@click.option("--script-args", metavar="TEXT", help="The script's arguments, as after --.")
@click.option("--rebuild", is_flag=True, help="Run every stage, even where the cache has its result.")
@click.option("--timeout", metavar="SECONDS", type=float, default=3600, help="Per stage; 0 for none. [default: 3600]")
@shared.ignored_repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> "Result":
    """Make a port through a chain of cached, recorded stages.

    INPUT is an .onnx, a .tflite, or a PyTorch script, which is executed: script.py, or script.py::HASH from
    `xcheck discover`.

    \b
    Examples:
      xcheck build model.onnx quantize --data photos --preprocess unit
      xcheck build --save-model model.onnx script.py export --opset 17 --validate optimize
      xcheck build --check --data photos --preprocess unit int8.tflite xcore --thread-count 5
    """
    return xcheck.build(**options)
