"""Runs the named benchmarks, or all of them, and prints a Markdown table."""

import importlib
import sys
import tempfile
from pathlib import Path


def main(names: list[str]) -> None:
    known = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem != "harness")
    if unknown := set(names) - set(known):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    print("| Benchmark | What | Measured | Target |\n|---|---|---|---|")
    for name in names or known:
        with tempfile.TemporaryDirectory(prefix="xcheck-benchmark-") as folder:
            for figure in importlib.import_module(f"scripts.benchmarks.{name}").measure(Path(folder)):
                missed = " **missed**" if figure.met is False else ""
                print(f"| `{name}` | {figure.what} | {figure.measured} | {figure.target}{missed} |", flush=True)


main(sys.argv[1:])
