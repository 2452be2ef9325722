"""What a second job gains, and what it costs to find that a sweep is unchanged."""

from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.harness import Figure, at_least, at_most, cost, side_by_side, xcheck
from xcheck.samples import model_path
from xcheck.samples.drawing import write_images


def _experiment(folder: Path, cells: int, frames: int) -> Path:
    write_images(folder / f"images-{frames}", frames)
    file = folder / f"cells-{cells}.toml"
    file.write_text(f"""
data = "images-{frames}"
preprocess = "unit"

[reference]
model = '{model_path("float.tflite")}'

[[port]]
model = '{model_path("int8.tflite")}'
options = {{ kernels = "reference" }}
matrix = {{ vars.copy = {list(range(cells))} }}
""")
    return file


def measure(folder: Path) -> Iterator[Figure]:
    def forget() -> None:
        for repo in folder.glob("*.db"):
            repo.unlink()

    file = _experiment(folder, cells=8, frames=480)
    commands = (xcheck("sweep", file, "--jobs", jobs, "--repo", folder / f"{jobs}.db") for jobs in (1, 2))
    yield at_least("8 equal cells, `--jobs 2` against `--jobs 1`", *side_by_side(*commands, runs=2, before=forget), 1.6)

    command = xcheck("sweep", _experiment(folder, cells=200, frames=24), "--jobs", 2, "--repo", folder / "200.db")
    first = cost(command)
    yield at_most("200 unchanged cells against their first sweep", side_by_side(command, runs=3)[0], first, 0.05)
