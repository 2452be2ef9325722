import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("doctor")
@shared.repo_option
@shared.reporting(*shared.TEXT_FORMATS)
def command(repo: str | None) -> Result:
    """Check the repo for damage, and try each runtime.

    Exits 2 if the repo is damaged, and 4 if an installed runtime does not work.

    \b
    Example:
      xcheck doctor --repo nightly.db
    """
    with shared.progress_bar("Checking") as progress:
        return xcheck.doctor(repo=repo, progress=progress)
