from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.cli.stage_arguments import ScriptCommand

if TYPE_CHECKING:
    from xcheck.records.result import Result


@click.command("discover", cls=ScriptCommand)
@click.argument("script", metavar="SCRIPT... [-- SCRIPT_ARGS]", nargs=-1, required=True, type=click.Path())
@click.option("--max-depth", metavar="N", type=int, default=0, help="Also list submodules, N levels down.")
@click.option("--script-labels", metavar="A,B", multiple=True, help="Only scripts whose `# labels:` line has them all.")
@click.option("--script-args", metavar="TEXT", help="The script's arguments, as after --.")
@shared.path_option("--python", "The interpreter or environment that has PyTorch.", "INTERPRETER")
@click.option("--timeout", metavar="SECONDS", type=float, default=600, help="Per script; 0 for none. [default: 600]")
@shared.ignored_repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> "Result":
    """List a script's PyTorch models, or describe a model file.

    This executes the script, with your permissions. A folder stands for the scripts in it.

    \b
    Examples:
      xcheck discover classify.py --max-depth 1 -- --size 224
      xcheck discover int8.tflite
    """
    return xcheck.discover(**options)
