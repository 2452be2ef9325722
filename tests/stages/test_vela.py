"""Arm's compiler for the Ethos-U."""

import re
from pathlib import Path

import pytest

import xcheck
from tests.stages.support import failed_build


@pytest.fixture
def _installed(toolchain):
    toolchain("vela")


def test_the_facts_are_the_compilers_own_and_labeled_as_estimates(cli, _installed, models):
    arguments = ("build", "--save-model", "npu.tflite", models["int8.tflite"], "vela", "--no-fallback")
    printed = cli(*arguments).out
    assert "estimated npu cycles" in printed and "xcheck import" in printed and "xcheck run" not in printed
    built = cli(*arguments, "--format", "json").json
    facts, log = built["stages"][0]["facts"], Path(built["stages"][0]["log"]).read_text()
    assert facts["estimated_npu_cycles"] == sum(map(int, re.findall(r" NPU +\d+ +[\d.]+ +(\d+) ", log))) > 0
    sram = float(re.search(r"Total SRAM used +([\d.]+) KiB", log)[1])
    assert round(facts["estimated_memory_bytes"]["SRAM"] / 1024, 2) == sram
    assert (facts["cpu_ops"], facts["clock_mhz"]) == ([], 500)
    cli("import", built["estimates"], "--name", "npu")
    assert cli("profile", "npu", "--no-fallback", "--format", "json").json["estimated"]


def test_its_options_reach_the_compiler(_installed, models):
    def facts(**options):
        return xcheck.build(models["int8.tflite"], {"vela": options}).stages[0].facts

    assert facts(accelerator_config="ethos-u55-32")["estimated_npu_cycles"] > 2 * facts()["estimated_npu_cycles"]
    assert facts(system_config="Ethos_U55_Deep_Embedded", memory_mode="Shared_Sram")["clock_mhz"] == 200


def test_ops_on_the_cpu_have_its_reason_and_fail_the_gate(cli, _installed, models):
    error = cli("build", "--cache-dir", "cache", models["float.tflite"], "vela", "--no-fallback", status=2).err
    assert "unsupported DataType Float32" in error and not list(Path("cache").rglob("*.*"))
    built = xcheck.build(models["float.tflite"], "vela")
    assert "put quantize before it" in built.stages[0].warnings[0]
    assert built.stages[0].facts["npu_ops"] == 0 and "Conv2D" in {
        op["op_type"] for op in built.stages[0].facts["cpu_ops"]
    }
    cli("profile", xcheck.import_results(built.estimates).id, "--no-fallback", status=1)


def test_a_crash_gives_its_reason(cli, _installed):
    Path("junk.tflite").write_text("junk")
    assert "Compilation failed" in failed_build(cli, "junk.tflite", "vela")


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        (("--memory-mode", "Sram_Only"), "Give --system-config and --memory-mode"),
        (("--config", "absent.ini"), "absent.ini"),
        (("--check", "--data", "."), "Only a device runs"),
    ],
)
def test_bad_options_need_no_toolchain(cli, models, options, cure):
    assert cure in cli("build", models["int8.tflite"], "vela", *options, status=2).err
