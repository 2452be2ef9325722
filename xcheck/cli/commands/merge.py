from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared

if TYPE_CHECKING:
    from xcheck.records.merge import Merge


@click.command("merge")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path())
@click.option("--prefix", metavar="TEXT", help="Put this before each incoming name, such as pinned/.")
@click.option("--replace", is_flag=True, help="Move a taken name to the incoming experiment; the old one keeps its id.")
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(files: tuple[str, ...], **options: Any) -> "Merge":
    """Copy other repos, or bundles, into this repo.

    Merging a file again adds only what is new. An experiment whose name is taken gets its id appended.

    \b
    Examples:
      xcheck merge board.db laptop.db
      xcheck merge baseline.db --prefix pinned/
    """
    result: Merge = xcheck.merge(*files, **options)
    return result
