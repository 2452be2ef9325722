"""The `xcore` stage."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from xcheck.adapters.xcore import XCORE
from xcheck.process.toolchains import Toolchain
from xcheck.records.errors import InputError, did_you_mean, warn
from xcheck.records.options import Option, parse_options
from xcheck.stages.base import Facts, Options, Stage

_PREFIX = "xcore-"
_ARENA = re.compile(r"Tensor arena size\s*:\s*(\d+)")
_UNOPTIMIZED = re.compile(r"Op left unoptimized!\s*\nReason: (.*)(?:\nName: (.*))?")
_MOST_THREADS = 5
# Ours, by the compiler's name for them.
_RENAMED = {"dont-minify": "keep-names", "tc": "thread-count", "f": "weights-file"}


class XCoreStage(Stage):
    """Optimize an int8 TFLite model for xcore.ai with XMOS's graph transformer."""

    formats = (".tflite",)
    produces, product, runtime = ".xcore.tflite", "an XMOS build", "xcore"
    lossless = False
    side_outputs = {"weights-file": ".params"}  # noqa: RUF012  (a class variable in Stage)
    example = "xcheck build int8.tflite xcore --thread-count 5 --weights-file model.params"
    options = (
        Option("thread-count", f"Hardware threads to use, 1 to {_MOST_THREADS}.", int, 1, minimum=1),
        Option("weights-file", "Keep the weights apart, for flash, and copy them here.", Path, harmless=True),
        Option("load-externally-if-larger", "Bytes above which a constant goes to that file; else 96.", int, minimum=0),
        Option("conv-err-threshold", "Leave a convolution unoptimized above this error.", float, 0.25, minimum=0),
        Option("force-conv-err-full-check", "Compute that error exactly, which is slow.", bool, False),
        Option("conv-multiplier-factor", "Clamp multipliers to this many times the smallest.", int, minimum=1),
        Option("keep-names", "Keep tensor names; the compiler calls this dont-minify.", bool, False),
        Option("reduce-memory", "Trade speed for memory, where the installed compiler can.", bool, False),
        Option("compiler", "An xcore-opt to use instead of the toolchain's.", Path, runs_code=True, harmless=True),
        Option("*", "Any other option of xcore-opt, with or without its xcore- prefix."),
    )

    @classmethod
    def toolchain(cls, format: str, options: Options) -> Toolchain | None:
        return None if options["compiler"] else XCORE

    @classmethod
    def settle(cls, format: str, options: Options) -> dict[str, Any]:
        declared = {option.name for option in cls.options}
        others = {
            key.replace("_", "-").lstrip("-").removeprefix(_PREFIX): options[key] for key in options.keys() - declared
        }
        named = {key: value for key, value in options.items() if key in declared}
        named.update({_RENAMED.get(key, key): others[key] for key in sorted(others)})
        settled = parse_options(cls.options, named, "The stage xcore")
        if settled["thread-count"] > _MOST_THREADS:
            raise InputError(f"xcore --thread-count must be 1 to {_MOST_THREADS}, not {settled['thread-count']}.")
        if settled["load-externally-if-larger"] is not None and not settled["weights-file"]:
            raise InputError("xcore --load-externally-if-larger needs a place for the weights. Add --weights-file.")
        return settled

    def build(self, source: Path, target: Path, options: Options) -> Facts:
        compiler = (
            options["compiler"] or shutil.which("xcore-opt", path=str(Path(sys.executable).parent)) or "xcore-opt"
        )
        flags = self._flags(compiler, options, target)
        expected = [target, Path(f"{target}.params")] if options["weights-file"] else [target]
        printed = self.run_program("xcore-opt", [compiler, str(source), "-o", str(target), *flags], expected)
        if b"XC_" not in target.read_bytes():
            warn("xcore-opt optimized none of the model's ops. It needs an int8 model: put quantize before it.")
        arena = _ARENA.search(printed)
        left = [{"name": name, "reason": reason} for reason, name in _UNOPTIMIZED.findall(printed)]
        return {
            "arena_bytes": int(arena[1]) if arena else None,
            "unoptimized_count": len(left),
            "unoptimized_ops": left,
        }

    def _flags(self, compiler: str, options: Options, target: Path) -> list[str]:
        values = {**options, "compiler": None, "weights-file": options["weights-file"] and f"{target}.params"}
        values["dont-minify"] = values.pop("keep-names")
        known = set(re.findall(r"^\s+--([\w-]+)", self._help(compiler), re.MULTILINE))
        flags = []
        for name, value in values.items():
            if value is None or value is False:
                continue
            flag = name if name in known and _PREFIX + name not in known else _PREFIX + name
            if known and flag not in known:
                nearest = did_you_mean(name, [each.removeprefix(_PREFIX) for each in known if each.startswith(_PREFIX)])
                raise InputError(
                    f"The installed xcore-opt has no option {name}.{nearest} Its --help-hidden lists them."
                )
            flags.append(f"--{flag}" if str(value) == "True" else f"--{flag}={value}")
        return flags

    def _help(self, compiler: str) -> str:
        try:
            finished = subprocess.run([compiler, "--help-hidden"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        except OSError as error:
            raise InputError(f"Cannot start {compiler}: {error.strerror}. {XCORE.install_hint}") from None
        return finished.stdout.decode(errors="replace")
