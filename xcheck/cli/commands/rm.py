import click

import xcheck
from xcheck.cli import shared
from xcheck.records.errors import counted, note
from xcheck.records.result import Result


@click.command("rm")
@shared.experiment_argument("experiments", nargs=-1, required=True)
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(experiments: tuple[str, ...], repo: str | None) -> Result:
    """Remove experiments and give their space back.

    \b
    Example:
      xcheck rm old-port 3f9c2a71
    """
    removed = xcheck.rm(*experiments, repo=repo)
    note(f"Removed {counted(len(removed), 'experiment')}.")
    return removed
