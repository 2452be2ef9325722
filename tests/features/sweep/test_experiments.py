"""The files of experiments/, as a fresh clone has them."""

from pathlib import Path

import pytest

import xcheck
from tests.features.sweep.support import by_name

EXPERIMENTS = Path(__file__).parents[3] / "experiments"


def test_each_file_has_a_test_here():
    for file in EXPERIMENTS.glob("*.toml"):
        assert f'"{file.name}"' in Path(__file__).read_text()


@pytest.mark.slow
def test_float_against_int8():
    result = xcheck.sweep(EXPERIMENTS / "float-vs-int8.toml", jobs=2)
    assert result, str(result)
    cells = by_name(result)
    assert cells["float.tflite-litert"].distance < 1e-5 < cells["int8.tflite-litert"].distance
    assert cells["int8-onnxruntime"].size_bytes < result.references[0].size_bytes / 2


@pytest.mark.slow
def test_litert_kernels():
    result = xcheck.sweep(EXPERIMENTS / "litert-kernels.toml")
    assert [cell.verdict for cell in result.cells] == ["pass"] * 3
    assert by_name(result)["int8-reference"].distance == 0


def test_xmos_threshold(toolchain):
    toolchain("xcore")
    result = xcheck.sweep(EXPERIMENTS / "xmos-threshold.toml", jobs=2)
    assert result, str(result)
    strictest, *_, loosest = result.cells
    assert strictest.arena_bytes > loosest.arena_bytes
    assert strictest.distance < loosest.distance


def test_vendors(toolchain):
    """Three of its ports, to save time. The whole file is checked all the same."""
    for name in ("tflm", "ncnn", "rknn"):
        toolchain(name)
    result = xcheck.sweep(EXPERIMENTS / "vendors.toml", only=["tflm", "ncnn", "rknn-int8"])
    micro, ncnn, rknn = result.cells
    assert (micro.status, ncnn.verdict, rknn.verdict) == ("complete", "pass", "pass"), str(result)
    assert micro.arena_bytes < micro.size_bytes < ncnn.size_bytes and rknn.latency_ms > 0


def test_vendors_reports_what_is_not_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("XCHECK_TOOLCHAINS", str(tmp_path))
    result = xcheck.sweep(EXPERIMENTS / "vendors.toml")
    assert {cell.status for cell in result.cells} == {"unavailable"} and result.exit_status == 3
    assert "xcheck toolchain rknn" in str(result)


def test_tvm_layouts(toolchain):
    toolchain("tvm")
    result = xcheck.sweep(EXPERIMENTS / "tvm-layouts.toml")
    assert [(cell.verdict, cell.timed_alone) for cell in result.cells] == [("pass", True)] * 3
