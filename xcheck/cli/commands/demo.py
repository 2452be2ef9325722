import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("demo")
@click.option("--folder", type=click.Path(), default="xcheck-demo", show_default=True, help="Where to put its files.")
@shared.ignored_repo_option
@shared.reporting(*shared.TEXT_FORMATS)
def command(folder: str) -> Result:
    """See xcheck pass healthy ports and catch a broken one.

    It works offline, on a model that ships with xcheck, in a repo of its own.

    \b
    Example:
      xcheck demo
    """
    return xcheck.demo(folder)
