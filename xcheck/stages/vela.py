"""The `vela` stage."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path
from typing import Any

from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, warn
from xcheck.records.options import Option
from xcheck.stages.base import Facts, Options, Stage
from xcheck.stages.estimates import FALLBACK, estimate_facts

_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_ACCELERATORS = tuple(f"ethos-{family}-{macs}" for family, sizes in _MACS.items() for macs in sizes)
_PASSED_ON = ("accelerator-config", "optimise", "system-config", "memory-mode", "arena-cache-size")
_ARMS_CONFIG = "Arm/vela.ini"
_REASON = re.compile(r"operator: .*, ofm: '(.*)'\nReason: (.*)")
_MODEL, _TABLE, _PRINTED = "model.tflite", "model_per-layer.csv", "printed.txt"


class VelaStage(Stage):
    """Compile a quantized TFLite model for Arm's Ethos-U, and record the compiler's estimates."""

    formats = (".tflite",)
    requires = Toolchain("vela", {"ethos-u-vela": "ethosu"})
    produces, product = ".vela.tflite", "an Ethos-U build"
    lossless, runs_on_host = False, False
    estimates = ".layers.csv"
    example = "xcheck build --save-model npu.tflite int8.tflite vela --accelerator-config ethos-u55-128 --no-fallback"
    options = (
        Option("accelerator-config", "The NPU, and its MACs per cycle.", str, "ethos-u55-256", _ACCELERATORS),
        Option("optimise", "Speed, or the least SRAM.", str, "Performance", ("Performance", "Size")),
        Option("config", "A file of systems and memory modes, instead of Arm's.", Path, harmless=True),
        Option("system-config", "A system of that file, which sets the clock and the memories.", harmless=True),
        Option("memory-mode", "A memory mode of that file, such as Sram_Only.", harmless=True),
        Option("arena-cache-size", "The bytes of SRAM to aim for.", int, minimum=0),
        FALLBACK,
    )

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        if options["config"] and not Path(options["config"]).is_file():
            raise InputError(f"vela --config {options['config']} is no file. Name an .ini file, or drop the option.")
        choices = [bool(options[name]) for name in ("system-config", "memory-mode")]
        if (options["config"] or any(choices)) and not all(choices):
            raise InputError("Vela takes a system and a memory mode together. Give --system-config and --memory-mode.")
        return dict(options)

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        shutil.copyfile(source, self.scratch / _MODEL)  # it names its files after the model, and wants that suffix
        flags = [f"--{name}={options[name]}" for name in _PASSED_ON if options[name] is not None]
        if options["system-config"]:
            flags.append(f"--config={options['config'] or _ARMS_CONFIG}")
        command = [sys.executable, "-m", "ethosu.vela", _MODEL, "--output-dir=.", "--verbose-performance", *flags]
        compiled, table = self.scratch / "model_vela.tflite", self.scratch / _TABLE
        printed = self.run_program("Vela", command, [compiled, table])
        (self.scratch / _PRINTED).write_text(printed, encoding="utf-8")
        shutil.move(compiled, target)
        shutil.copyfile(table, f"{target}{self.estimates}")
        if b"ethos-u" not in target.read_bytes():
            warn("Vela gave the NPU none of the model's ops. It needs a quantized model: put quantize before it.")
        return {}

    def verify(self, target: Path, options: Options) -> Facts:
        from xcheck.importers.profiles.vela import VelaImporter

        table = VelaImporter(self.scratch / _TABLE, {})
        reasons = dict(_REASON.findall((self.scratch / _PRINTED).read_text(encoding="utf-8")))
        facts = estimate_facts(table.events(), options, reasons)
        for summary in self.scratch.glob("model_summary_*.csv"):
            facts |= {"clock_mhz": table.clock_mhz(summary), "estimated_memory_bytes": table.memory_bytes(summary)}
        return facts
