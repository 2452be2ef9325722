"""The time and memory of `verify` on Google's MobileNet pair, against one run of the reference."""

from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.harness import SHARED_DATA, Figure, at_most, cost, side_by_side, xcheck

_MODELS, _IMAGES = SHARED_DATA / "models" / "mobilenet-v1", SHARED_DATA / "inputs" / "imagenet" / "images"


def measure(folder: Path) -> Iterator[Figure]:
    repo, reference = folder / "xcheck.db", _MODELS / "float.tflite"
    options = ("--preprocess", "inception,crop=0.875", "--repo", repo)
    run = xcheck("run", reference, "--data", _IMAGES, *options[:2], "--repo", folder / "runs.db")
    verify = xcheck("verify", reference, _MODELS / "uint8.tflite", *options, "--data")
    calls = [*verify, _IMAGES], [*verify, _IMAGES]
    one, first, second = side_by_side(run, *calls, runs=3, before=lambda: repo.unlink(missing_ok=True))
    yield at_most("MobileNet and its uint8 form on 300 images, against one `run`", first, one, 15)
    yield at_most("The same call again", second, one, 3)
    for copy in range(4):
        (folder / "many" / f"copy-{copy}").mkdir(parents=True)
        for image in _IMAGES.iterdir():
            (folder / "many" / f"copy-{copy}" / image.name).symlink_to(image)
    (folder / "many.txt").write_text("".join(f"{path}\n" for path in sorted((folder / "many").glob("*/*"))))
    ratio = cost([*verify, folder / "many.txt"]).megabytes / first.megabytes
    yield Figure("Memory on four times the images", f"{ratio:.2f}x ({first.megabytes:.0f} MB)", "flat", ratio < 1.25)
