from typing import Any

import click

import xcheck
from xcheck.cli import shared


@click.command("run")
@click.argument("model", type=click.Path())
@shared.path_option("--data", "A folder of images or tensors, a list file, a .npy or a .npz.", "PATH")
@click.option(
    "--preprocess",
    metavar="SPEC",
    help="raw, unit, inception, torchvision or caffe, then ,KEY=VALUE for fit, crop, short-side, resize, pad, "
    "channels, mean, std, exif, size, layout, quantize, dtype, scale or zero-point. Or file.py:function. "
    "[default for images: from the model's metadata, or by accuracy]",
)
@shared.filing_options
@click.option("--runtime", metavar="NAME", help="See `xcheck runtimes`. [default: by the model's format]")
@shared.key_value_option(
    "-o", "--option", "options", help="An option of the runtime: `xcheck runtimes NAME` lists them."
)
@shared.path_option("--python", "Run the runtime in a worker under this interpreter.", "INTERPRETER")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    default=600,
    help="For each call to a worker or a command; 0 for none. [default: 600]",
)
@click.option("--limit", metavar="N", type=int, help="Run only the first N frames.")
@click.option("--batch-size", metavar="N", type=int, help="Frames per call, where the model's batch axis is free.")
@click.option("--jobs", metavar="N", type=int, help="Frames in parallel. Results do not depend on it. [default: cores]")
@click.option("--repeat", metavar="N", type=int, default=1, help="Run all frames N times, to see if results vary.")
@click.option("--profile", is_flag=True, help="Also record per-op timings, in a pass of their own.")
@click.option("--no-fallback", is_flag=True, help="Refuse to run if the accelerator leaves an op to the CPU.")
@click.option("--resume", is_flag=True, help="Continue the unfinished run of this --name, or start it.")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> "xcheck.Experiment":
    """Run a model on your data and store the results.

    \b
    Examples:
      xcheck run float.onnx --data photos --labels labels.txt --preprocess unit --name reference
      xcheck run int8.tflite --like reference -o kernels=builtin --name port --tags int8
    """
    with shared.progress_bar("Running") as progress:
        return xcheck.run(**options, progress=progress)
