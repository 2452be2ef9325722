"""Importing a 400 MB MLPerf log of full vectors, against json.load plus decoding it."""

from pathlib import Path

import numpy as np

from scripts.benchmarks.harness import Figure, at_most, memory_under, python, side_by_side, xcheck

FRAMES, CLASSES = 50_000, 1_000
LOAD_AND_DECODE = """
import json, sys
import numpy as np
with open(sys.argv[1]) as file:
    entries = json.load(file)
vectors = {entry["qsl_idx"]: np.frombuffer(bytes.fromhex(entry["data"]), np.float32) for entry in entries}
"""


def write_log(path: Path) -> None:
    """Shuffled, and laid out as LoadGen writes it."""
    random = np.random.default_rng(0)
    with path.open("w") as log:
        log.write("[")
        for issued, sample in enumerate(random.permutation(FRAMES)):
            scores = np.exp(3 * random.standard_normal(CLASSES, np.float32))
            data = (scores / scores.sum()).tobytes().hex().upper()
            log.write(f'{"," if issued else ""}\n{{ "seq_id" : {issued}, "qsl_idx" : {sample}, "data" : "{data}" }}')
        log.write("\n]\n")


def measure(folder: Path) -> list[Figure]:
    log, repo = folder / "mlperf_log_accuracy.json", folder / "mlperf.db"
    write_log(log)
    ours, plain = side_by_side(
        xcheck("import", log, "-o", "dtype=float32", "--repo", repo),
        python(LOAD_AND_DECODE, log),
        before=lambda: repo.unlink(missing_ok=True),
    )
    what = f"import of a {log.stat().st_size / 1e6:.0f} MB MLPerf log"
    return [at_most(f"{what}, against json.load and decoding", ours, plain, 1.5), memory_under(what, ours, 200)]
