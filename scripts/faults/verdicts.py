"""How often `xcheck verify` is wrong, on models that played no part in its design: python -m scripts.faults.verdicts.

It needs the toolchains torch and nncf. Every port is a dump of outputs, with its precision declared.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import xcheck
from scripts.faults import conversion, edits
from scripts.faults.planting import Port, moved
from scripts.faults.subjects import SUBJECTS, Device, toolchain_python
from scripts.faults.trials import Bench, dumped_trials, healthy_trials
from xcheck.records.errors import XcheckWarning, quietly

FRAMES, CALIBRATION_FRAMES, CALIBRATIONS = 300, 32, 3
MOST_FAILED, MOST_INCONCLUSIVE, MOST_PASSED = 0.01, 0.1, 0.01
SOUND, SHIFTED, BROKEN = "sound", "shifted by one pixel", "with another fault"
_VERDICTS = ("pass", "inconclusive", "fail")
_ONE_PIXEL = ([0, 1], [0, -1], [1, 0], [-1, 0])


def by_nncf(source, frames, target, kind):
    feeds, stacked = edits.feeds(onnx.load(source), frames), target.with_suffix(".npz")
    np.savez(stacked, **{name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]})
    script = Path(__file__).with_name("nncf_side.py")
    command = [toolchain_python("nncf"), "-P", script, source, stacked, target, kind]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def by_onnxruntime(source, frames, target, kind):
    onnx.save(conversion.quantized(onnx.load(source), frames, per_channel=kind == "per-channel"), target)


def quantized_ports(bench):
    """Each quantizer's ports, calibrated on several samples of the frames."""
    source = bench.subject.model(bench.subject.reference)
    if conversion.is_transformer(onnx.load(source)):  # which onnxruntime quantizes with no calibration
        plans = [(by_nncf, "transformer", CALIBRATIONS), (by_onnxruntime, "per-tensor", 1)]
    else:
        plans = [(by_nncf, kind, CALIBRATIONS) for kind in ("performance", "mixed")]
        plans += [(by_onnxruntime, kind, CALIBRATIONS) for kind in ("per-channel", "per-tensor")]
    for quantize, kind, count in plans:
        for number in range(count):
            name, target = f"int8 {quantize.__name__} {kind} {number}", bench.folder / "quantized.onnx"
            quantize(source, bench.rng(name).permutation(bench.subject.values())[:CALIBRATION_FRAMES], target, kind)
            device = Device(target)
            yield name, (device, Port(bench.subject, device).raw())


def ports_of(bench):
    """Each as its row of the table, its experiment, its kind and what was planted."""
    for trial in healthy_trials(bench, lambda row: True):
        if trial.reference == bench.reference and "declared" not in trial.kind:
            yield SOUND, trial.port, trial.kind, ""
    for kind, port in quantized_ports(bench):
        yield SOUND, bench.dump(Port(bench.subject, *port).outputs()), kind, ""
        if kind.endswith(" 0") and "nncf" in kind:
            bench.ports[kind] = port
    for kind in bench.ports if bench.subject.size else ():
        for steps in _ONE_PIXEL:
            yield SHIFTED, bench.dump(bench.port(kind, on_bytes=[moved(steps)]).outputs()), kind, str(steps)
    for trial in dumped_trials(bench, lambda row: True):
        yield BROKEN, trial.port, trial.kind, trial.detail


def verdicts_of(subject, folder, seed):
    bench = Bench(dataclasses.replace(subject, frames=FRAMES), folder, seed)
    options = {"mask": "attention_mask" if subject.is_text else None, "no_retry": True, "repo": bench.repo}
    for row, port, kind, planted in ports_of(bench):
        try:
            result = xcheck.verify(bench.reference, port, precision="int8" if "int8" in kind else None, **options)
            verdict, reason = result.verdict, next(iter(result.reasons), "")
        except xcheck.InputError as refusal:  # outputs of another shape
            verdict, reason = "fail", str(refusal)
        is_expected = verdict == ("pass" if row == SOUND else "fail")
        said = "" if is_expected else reason
        print(f"{verdict:12} {subject.name} {port} {kind}, {row} {planted} {said}", file=sys.stderr, flush=True)
        yield row, verdict


def main():
    held_out = [one.name for one in SUBJECTS if one.is_held_out and one.reference != one.quantized]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=held_out, choices=held_out)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the repos here")
    options, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch, quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore", XcheckWarning)
        for subject in (one for one in SUBJECTS if one.name in options.models):
            folder = (options.keep or Path(scratch)).resolve() / f"{subject.name}-{options.seed}"
            folder.mkdir(parents=True)
            counts.update(verdicts_of(subject, folder, options.seed))
    totals = {row: sum(counts[row, verdict] for verdict in _VERDICTS) for row in (SOUND, SHIFTED, BROKEN)}
    print("| Ports | Count | Passed | Inconclusive | Failed |\n|---|--:|--:|--:|--:|")
    for row, total in totals.items():
        print(f"| {row} | {total} | {' | '.join(str(counts[row, verdict]) for verdict in _VERDICTS)} |")
    return int(
        counts[SOUND, "fail"] > MOST_FAILED * totals[SOUND]
        or counts[SOUND, "inconclusive"] > MOST_INCONCLUSIVE * totals[SOUND]
        or counts[SHIFTED, "pass"] + counts[BROKEN, "pass"] > MOST_PASSED * (totals[SHIFTED] + totals[BROKEN])
    )


if __name__ == "__main__":
    sys.exit(main())
