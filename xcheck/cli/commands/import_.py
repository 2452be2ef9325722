from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

import xcheck
from xcheck.cli import shared

if TYPE_CHECKING:
    from xcheck.records.options import Option


class ImportCommand(click.Command):
    """Its help lists the installed formats and their options, from their own declarations."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from xcheck import registry
        from xcheck.importers.outputs import COMMON_OPTIONS

        importers = registry.load_all("importer")
        for title, holds_results in (("Formats of results, for --from", True), ("Formats of profiles", False)):
            rows = [
                row
                for name, kind in importers.items()
                if issubclass(kind, xcheck.Importer) == holds_results
                for row in [(name, (kind.__doc__ or "").strip().partition("\n")[0]), *_rows(kind.options, "  ")]
            ]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
        with formatter.section("Options of every format of results (scale.NAME=S and the like set one output's)"):
            formatter.write_dl(list(_rows(COMMON_OPTIONS, "")))


def _rows(options: Sequence["Option"], indent: str) -> Iterator[tuple[str, str]]:
    for option in options:
        choices = f" [{', '.join(option.choices)}]" if option.choices else ""
        default = "" if option.default is None else f" [default: {option.default}]"
        yield f"{indent}-o {option.name}", f"{option.help}{choices}{default}"


@click.command("import", cls=ImportCommand)
@click.argument("path", type=click.Path())
@click.option("--from", "from_format", metavar="FORMAT", help="The format of PATH. [default: detected]")
@shared.key_value_option("-o", "--option", "options", help="An option of the importer; see below.")
@click.option(
    "--attach",
    metavar="EXP",
    shell_complete=shared.complete_experiment,
    help="Add a profile to this experiment instead of making a new one.",
)
@shared.filing_options
@shared.repo_option
@shared.reporting(*shared.TABLE_FORMATS)
def command(**options: Any) -> "xcheck.Experiment":
    """Store results or a profile that another tool wrote.

    \b
    Examples:
      xcheck import outputs.npy --like reference --name npu
      xcheck import output/ --like reference -o dtype=uint8 -o scale=0.00390625
      xcheck import mlperf_log_accuracy.json --labels val_map.txt
    """
    with shared.progress_bar("Importing") as progress:
        return xcheck.import_results(**options, progress=progress)
