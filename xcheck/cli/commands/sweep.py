from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared

if TYPE_CHECKING:
    from xcheck.records.sweep import Sweep


@click.command("sweep")
@click.argument("file", metavar="FILE.toml", type=click.Path())
@click.option("--jobs", metavar="N", type=int, help="Jobs at a time. [default: 1; on Slurm, all]")
@click.option("--dry-run", is_flag=True, help="Check the file and show the plan, without running anything.")
@click.option("--retry", metavar="failed|timeout|all", multiple=True, help="Run these cells again, though unchanged.")
@click.option("--only", metavar="PATTERN", multiple=True, help="Only the ports with such a name, as in 'int8-*'.")
@click.option(
    "--timeout", metavar="SECONDS", type=float, help="For each job; 0 for none. [default: the file's, else 3600]"
)
@click.option("--executor", type=click.Choice(["local", "slurm"]), default="local", help="[default: local]")
@click.option("--partition", metavar="NAME", help="Slurm: the partition.")
@click.option("--time", metavar="TIME", help="Slurm: each job's time limit, in minutes or as 1:30:00.")
@click.option("--memory", "--mem", metavar="SIZE", help="Slurm: each job's memory, such as 8G.")
@click.option("--cpus", metavar="N", type=int, help="Slurm: each job's cores.")
@click.option("--gpus", metavar="[TYPE:]N", help="Slurm: each job's GPUs.")
@click.option("--gres", metavar="NAME:N", help="Slurm: other accelerators, such as npu:1.")
@click.option("--account", metavar="NAME", help="Slurm: the account to charge.")
@shared.key_value_option("--sbatch", help="Slurm: any other option of sbatch, such as qos=night.")
@shared.path_option("--work-dir", "Where jobs keep their files; nodes must share it. [default: the repo's]", "DIR")
@shared.path_option("--cache-dir", "The build cache. [default: $XCHECK_CACHE, else ~/.cache/xcheck]", "DIR")
@shared.allow_code_option
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "junit", "html")
def command(**options: Any) -> "Sweep":
    """Run and compare every port of an experiment file.

    Cells that are finished and unchanged are not run again. Exits 4 if a cell is broken, else 1 if one fails, else 3
    if one is inconclusive, else 0.

    \b
    A file, whose keys are the options of `run`:
      data = "photos"
      preprocess = "unit"
      [reference]
      model = "float.tflite"
      [[port]]
      model = "int8.tflite"
      matrix = { "options.kernels" = ["reference", "builtin", "xnnpack"] }

    \b
    Examples:
      xcheck sweep nightly.toml --dry-run
      xcheck sweep nightly.toml --jobs 4 --output junit.xml
      xcheck sweep nightly.toml --executor slurm --partition gpu --gpus 1 --time 30 --memory 8G
    """
    result: Sweep = xcheck.sweep(**options)
    return result
