"""Profiles that the real tools wrote, against the totals that those tools report."""

import contextlib
import csv
import json
import random
from pathlib import Path

import pytest

import xcheck
from tests.importers.profiles.helpers import named, ops_of
from xcheck import registry
from xcheck.numerics.timings import summarized
from xcheck.records.options import parse_options

# The importer, the ops, and the average inference in microseconds, as printed in the file.
FILES = {
    "tflite-benchmark/mobilenet-CPU.log": ("tflite-benchmark", 31, 162910),
    "tflite-benchmark/mobilenet-NPU.log": ("tflite-benchmark", 1, 2503.71),
    "tflite-benchmark/report.csv": ("tflite-benchmark", 19, 50.1641),
    "openvino/average_counters.csv": ("openvino-counters", 15, 331),
    "openvino/detailed_counters.csv": ("openvino-counters", 13, 221),
    "executorch/portable.etdp": ("etdump", 8, 3868.9017),
    "executorch/portable.tsv": ("inspector", 8, 3868.9017),
    "executorch/portable.table.txt": ("inspector", 8, 3868.9),
    "executorch/xnnpack.etdp": ("etdump", 8, 213.6667),
    "executorch/xnnpack.tsv": ("inspector", 8, 213.6667),
    "executorch/xnnpack.table.txt": ("inspector", 8, 213.667),
    "executorch/qnn.table.txt": ("inspector", 7, 1183.18),
    "qnn/optrace_resnet50.csv": ("qnn-profile", 79, (9308 + 5717 + 5680 + 5613 + 5592) / 5),
    "armnn/resnet8_float.profile.json": ("armnn-profile", 28, (110767.994 + 112054.572) / 2),
    "trtexec/resnet-A100-fp16.profile.json": ("trtexec-profile", 36, 80.896 / 0.0795569),
    "onnxruntime/resnet8_float.profile.json": ("onnxruntime-trace", 14, 478),
}


@pytest.fixture
def report(shared):
    return lambda name, **options: xcheck.profile(xcheck.import_results(shared / "results" / name), **options)


@pytest.mark.parametrize("name", FILES)
def test_is_detected_and_has_the_total_that_its_tool_reports(report, name):
    source, ops, total = FILES[name]
    found = report(name)
    assert (found.source, len(ops_of(found))) == (source, ops)
    assert found.totals[0].statistics.avg == pytest.approx(total, rel=1e-5)
    for parent in found.ops:
        inside = sum(op.avg for op in found.ops if op.parent == parent.id and op.unit == parent.unit)
        assert inside <= parent.avg * 1.001


@pytest.mark.parametrize("backend", ["portable", "xnnpack"])
def test_etdump_gives_the_statistics_that_inspector_computed(report, shared, backend):
    events = [op for op in report(f"executorch/{backend}.etdp").ops if op.name != "OPERATOR_CALL"]
    with (shared / f"results/executorch/{backend}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert [event.name for event in events] == [row["event_name"] for row in rows]
    for event, row in zip(events, rows):
        assert (str(event.delegated), event.phase == "load") == (
            row["is_delegated_op"],
            row["event_block_name"] == "Default",
        )
        for name in ("p10", "p50", "p90", "avg", "min", "max"):
            assert getattr(event, name) == pytest.approx(float(row[f"{name} (ms)"]) * 1000, abs=1e-4)


def test_cycles_under_a_heading_of_milliseconds_stay_cycles(report, cli):
    found = report("executorch/qnn.table.txt")
    convolution, call = named(found, "convolution"), named(found, "DELEGATE_CALL")
    assert (convolution.avg, convolution.unit, convolution.parent) == (12768, "cycles", call.id)
    assert (call.avg, call.unit, found.load_us) == (1171.51, "us", 123926)
    text = cli("profile", found.experiment).out
    assert "12,768 cycles" in text
    assert "1.17 ms" in text
    converted = named(xcheck.profile(found.experiment, clock_mhz=1000), "convolution")
    assert (converted.avg, converted.unit) == (12.768, "us")


def test_qnn_ops_add_up_to_the_accelerators_cycles(report):
    found = report("qnn/optrace_resnet50.csv")
    assert sum(op.avg for op in ops_of(found)) == pytest.approx((3755250 + 3422548 + 3391653 + 3357073 + 3351217) / 5)
    assert found.load_us == 561285


def test_groups_by_type_match_benchmark_models_own_summary(report):
    found = report("tflite-benchmark/mobilenet-CPU.log", by="type")
    assert [group.name for group in found.groups[:2]] == ["CONV_2D", "DEPTHWISE_CONV_2D"]
    assert found.groups[0].share == pytest.approx(0.88285, abs=1e-4)
    assert (found.groups[0].p50, found.latency_us.avg) == (None, 162980)


def test_trtexec_shares_are_its_percentages_and_nothing_is_invented(report, shared):
    name = "trtexec/resnet-A100-fp32.profile.json"
    layers, found = json.loads((shared / "results" / name).read_text())[1:], report(name)
    assert [op.share * 100 for op in found.ops] == pytest.approx([layer["percentage"] for layer in layers], abs=1e-3)
    assert {(op.p10, op.p90, op.min, op.max) for op in found.ops} == {(None,) * 4}


def test_a_delegate_that_hides_its_ops_stands_for_all_of_them(report):
    cpu, npu = (report(f"tflite-benchmark/mobilenet-{unit}.log").experiment for unit in ("CPU", "NPU"))
    (change,) = xcheck.profile(cpu, npu).ops
    assert (len(change.a_ops), len(change.b_ops), change.noise) == (31, 1, None)
    assert xcheck.profile(cpu, npu, no_fallback=True, max_slowdown=0).verdict == "pass"
    assert len(xcheck.profile(npu, cpu).fallbacks) == 31


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_and_nothing_is_stored(cli, shared, repo, name):
    whole = (shared / "results" / name).read_bytes()
    Path("cut").write_bytes(whole[: len(whole) * 11 // 20])
    assert "cut" in cli("import", "cut", "--from", FILES[name][0], status=2).err
    assert not repo.exists()


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(".etdp")])
def test_utf16_with_crlf_reads_the_same(report, shared, name):
    Path("saved").write_text((shared / "results" / name).read_text(encoding="utf-8"), "utf-16", newline="\r\n")
    assert xcheck.profile(xcheck.import_results("saved")).ops == report(name).ops


def damage(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at, length = chance.randrange(len(data)), chance.choice((0, 1, 1, 4, 60))
        words = (b"-", b"nan", b"1e999", b"\n", b"null", b"[]", b"{}", b"\xff\xff\xff\xff", b"9" * 400, b"")
        data[at : at + length] = chance.choice((chance.randbytes(length), chance.randbytes(length), *words))
    return data


@pytest.mark.parametrize("name", FILES)
def test_damage_gives_an_input_error_or_valid_timings(shared, name, rounds=25):
    kind, chance = registry.load("importer", FILES[name][0]), random.Random(name)
    whole, path = (shared / "results" / name).read_bytes(), Path("damaged")
    for _ in range(rounds):
        path.write_bytes(damage(whole, chance))
        with contextlib.suppress(xcheck.InputError):
            events = summarized(kind(path, parse_options(kind.options, {}, "")).events(), path)
            assert all(0 <= event.statistics.avg < 1e30 for event in events)
