"""Measures false passes and false alarms of --calibrated and --baseline on real classifiers.

Usage: python -m scripts.error_rates (needs the openvino extra).

Each port is run once on all frames. A trial then draws a seeded sample of frames, and judges the port on it
against a yardstick measured on the same sample, as a user with that data would.
"""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import xcheck
from scripts.benchmarks.harness import SHARED_DATA
from xcheck.engine.replay import replay
from xcheck.judging import yardstick
from xcheck.judging.measurement import Join, same_order
from xcheck.judging.pair import Pair
from xcheck.records.criteria import Criteria
from xcheck.records.errors import quietly
from xcheck.records.noise import Noise
from xcheck.store.reader import FrameReader
from xcheck.store.repo import Repo

SIZES, TRIALS = (50, 100, 300), 20
OTHER_KERNELS = ("builtin", "xnnpack")
PRECISE_OPENVINO = {"runtime": "openvino", "options": {"LP_TRANSFORMS_MODE": "NO"}}


@dataclass(frozen=True)
class Family:
    folder: str
    quantized: str
    data: str
    preprocess: str | None
    float_preprocess: str | None = None  # where it differs


FAMILIES = (
    Family("resnet8", "int8.tflite", "cifar10/images", "raw"),
    Family("mobilenet-v1", "uint8.tflite", "imagenet/images", "inception,crop=0.875"),
    Family("mobilenet-v2", "uint8.tflite", "imagenet/images", "inception,crop=0.875"),
    Family("vww", "int8.tflite", "imagenet/images", "unit"),
    Family("kws", "int8.tflite", "kws/bin", None, "raw,dtype=int8,scale=0.5847029,zero-point=83"),
)


def main() -> None:
    warnings.simplefilter("ignore", xcheck.XcheckWarning)
    verdicts: Counter[tuple[str, int, str, str]] = Counter()
    surprises: Counter[str] = Counter()
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder, quietly():
            repo = Path(folder) / "xcheck.db"
            ports = _record(family, repo)
            for mode, size, port, verdict in _trials(repo, ports):
                verdicts[mode, size, ports[port], verdict] += 1
                if verdict != {"healthy": "pass", "broken": "fail"}[ports[port]]:
                    surprises[f"{mode}, {size} frames, {family.folder}, {port}: {verdict}"] += 1
    print("| Yardstick | Frames | Healthy ports | failed | inconclusive | Broken ports | passed | inconclusive |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for mode in ("--calibrated", "--baseline"):
        for size in SIZES:
            cells = []
            for health, wrong in (("healthy", "fail"), ("broken", "pass")):
                counts = {v: verdicts[mode, size, health, v] for v in ("pass", "fail", "inconclusive")}
                total = sum(counts.values())
                cells += [str(total), f"{counts[wrong] / total:.1%}", f"{counts['inconclusive'] / total:.1%}"]
            print(f"| `{mode}` | {size} | {' | '.join(cells)} |")
    print(
        "\nVerdicts other than the expected one:",
        *(f"{count:>3} x {what}" for what, count in surprises.items()),
        sep="\n",
    )


def _record(family: Family, repo: Path) -> dict[str, str]:
    """Returns each port's name and whether it is healthy."""
    models, data = SHARED_DATA / "models" / family.folder, SHARED_DATA / "inputs" / family.data
    common = {"task": "classification", "repo": repo}
    if (models / "float.tflite").exists():
        preprocess = family.float_preprocess or family.preprocess
        xcheck.run(models / "float.tflite", data, preprocess=preprocess, name="float", **common)
    runs = {kernels: {"options": {"kernels": kernels}} for kernels in ("reference", *OTHER_KERNELS)}
    runs["openvino"] = PRECISE_OPENVINO
    for name, options in runs.items():
        xcheck.run(models / family.quantized, data, preprocess=family.preprocess, name=name, **options, **common)
    faults = _plant_faults(repo, is_image=family.preprocess is not None)
    return dict.fromkeys([name for name in runs if name != "reference"], "healthy") | dict.fromkeys(faults, "broken")


def _plant_faults(repo: Path, *, is_image: bool) -> list[str]:
    faults = {"shifted by one": lambda x: np.roll(x, 1, axis=2 if is_image else 1), "mirrored": lambda x: x[:, :, ::-1]}
    if is_image:
        faults["BGR"] = lambda x: x[..., ::-1]
    with Repo(repo) as store:
        healthy = store.find("xnnpack")
        pipeline, reader = replay(store, healthy), store.reader(healthy)
        outputs = np.asarray(reader.output(healthy.outputs[0].name, np.arange(len(reader))))
    results = {name: [] for name in faults}
    with pipeline.engine.opened() as runtime:
        for position in range(healthy.frames):
            [(key, feed)] = pipeline.feeds(position).items()
            for name, fault in faults.items():
                results[name].append(next(iter(runtime.infer({key: np.ascontiguousarray(fault(feed))}).values()))[0])
    stale = outputs.copy()
    stale[::10] = np.roll(outputs, len(outputs) // 3, axis=0)[::10]
    results["every tenth frame wrong"] = stale
    for name, values in results.items():
        np.save(repo.with_name("port.npy"), np.array(values))
        xcheck.import_results(repo.with_name("port.npy"), like="xnnpack", name=name, repo=repo)
    return list(results)


def _trials(repo: Path, ports: dict[str, str]) -> Iterator[tuple[str, int, str, str]]:
    generator = np.random.default_rng(0)
    with Repo(repo) as store:
        readers = {experiment.label: store.reader(store.find(experiment)) for experiment in store.experiments()}
        frames = len(readers["reference"])
        for size in SIZES:
            for _ in range(TRIALS if size < frames else 1):
                join = same_order(frames).only(np.sort(generator.choice(frames, size, replace=False)))
                yield from ((mode, size, port, verdict) for mode, port, verdict in _judge(readers, join, ports))


def _judge(readers: dict[str, FrameReader], join: Join, ports: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    def noise(a: str, b: str) -> dict[str, Noise]:
        return Pair(readers[a], readers[b], join, Criteria()).measure(noise=True).noise

    runs = [noise("reference", kernels) for kernels in OTHER_KERNELS]
    envelope = {name: yardstick.envelope([run[name] for run in runs]) for name in runs[0]}
    for port in ports:
        if port not in OTHER_KERNELS:  # they made the envelope, so their pass would prove nothing
            yield "--calibrated", port, _verdict(noise("reference", port), envelope, yardstick.CALIBRATED_MARGIN)
    if "float" in readers:
        baseline = noise("float", "reference")
        yield from (("--baseline", p, _verdict(noise("float", p), baseline, yardstick.BASELINE_MARGIN)) for p in ports)


def _verdict(port: dict[str, Noise], against: dict[str, Noise], margin: float) -> str:
    statuses = {gate.status for gate in yardstick.judge(port, against, margin, "")}
    return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"


if __name__ == "__main__":
    main()
