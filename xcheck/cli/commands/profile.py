from typing import Any

import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("profile")
@shared.experiment_argument("a")
@shared.experiment_argument("b", required=False)
@click.option(
    "--by", type=click.Choice(["op", "type", "backend"]), default="op", help="What a row stands for. [default: op]"
)
@click.option("--clock-mhz", metavar="MHZ", type=float, help="Convert cycles to time at this clock rate.")
@click.option("--max-slowdown", metavar="10%", help="Fail if B is slower than A by more than this, beyond noise.")
@click.option("--no-fallback", is_flag=True, help="Fail if an op (of B, given two) fell back to the CPU.")
@shared.path_option("--policy", "Apply the gates on timing in this TOML file.")
@click.option("--show", metavar="N|all", default="20", help="Rows to print. [default: 20]")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS, "html", "trace")
def command(**options: Any) -> Result:
    """Show where the time goes, or what got slower from A to B.

    Timings come from `run --profile`, or from `import` of another tool's profile.
    --format trace writes a Chrome trace, which Perfetto opens.

    \b
    Examples:
      xcheck profile reference --by type
      xcheck profile reference npu --max-slowdown 10% --no-fallback
    """
    result: Result = xcheck.profile(**options)
    return result
