import click

import xcheck
from xcheck.cli import shared
from xcheck.records.result import Result


@click.command("demo")
@click.option("--folder", type=click.Path(), default="xcheck-demo", show_default=True, help="Where to put its files.")
@click.option("--repo", hidden=True)
@shared.reporting(*shared.TEXT_FORMATS)
def command(folder: str, repo: str | None) -> Result:
    """See xcheck pass healthy ports and catch a broken one.

    It works offline, on a model that ships with xcheck, in a repo of its own.

    \b
    Example:
      xcheck demo
    """
    if repo or click.get_current_context().find_root().params.get("repo"):
        raise xcheck.InputError("The demo keeps a repo of its own in its folder. Drop --repo, or choose with --folder.")
    return xcheck.demo(folder)
