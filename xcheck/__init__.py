"""Check that a ported model still matches its reference.

Each command of the CLI is one function here. Names load on first use, so that importing xcheck costs nothing and
works in a worker that has only numpy.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Both runtimes read these once, at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

_MODULES = {
    "run": "workflows.run",
    "import_results": "workflows.import_results",
    "record": "workflows.recorder",
    "Recorder": "workflows.recorder",
    "compare": "workflows.compare",
    "calibrate": "workflows.calibrate",
    "explain": "workflows.explain",
    "layers": "workflows.layers",
    "profile": "workflows.profile",
    "inputs": "workflows.inputs",
    "discover": "workflows.discover",
    "build": "workflows.build",
    "sweep": "workflows.sweep",
    "merge": "workflows.merge",
    "bundle": "reports.bundle",
    "doctor": "workflows.doctor",
    "demo": "tour",
    "export": "workflows.export",
    "runtimes": "workflows.runtimes",
    "list": "workflows.manage",
    "show": "workflows.manage",
    "tag": "workflows.manage",
    "rm": "workflows.manage",
    "render": "reports",
    "Comparison": "records.comparison",
    "Experiment": "records.experiment",
    "XcheckError": "records.errors",
    "InputError": "records.errors",
    "ToolError": "records.errors",
    "XcheckWarning": "records.errors",
    "Runtime": "adapters.base",
    "Importer": "importers.base",
    "ProfileImporter": "importers.profiles.base",
    "Stage": "stages.base",
    "OpSamples": "records.timing",
    "Option": "records.options",
    "TensorSpec": "records.tensors",
    "FrameBatch": "records.frames",
}

# `list` stays out, so that a star import does not hide the built-in.
__all__ = sorted(set(_MODULES) - {"list"})

if TYPE_CHECKING:
    from xcheck.adapters.base import Runtime as Runtime
    from xcheck.importers.base import Importer as Importer
    from xcheck.importers.profiles.base import ProfileImporter as ProfileImporter
    from xcheck.records.comparison import Comparison as Comparison
    from xcheck.records.errors import InputError as InputError
    from xcheck.records.errors import ToolError as ToolError
    from xcheck.records.errors import XcheckError as XcheckError
    from xcheck.records.errors import XcheckWarning as XcheckWarning
    from xcheck.records.experiment import Experiment as Experiment
    from xcheck.records.frames import FrameBatch as FrameBatch
    from xcheck.records.options import Option as Option
    from xcheck.records.tensors import TensorSpec as TensorSpec
    from xcheck.records.timing import OpSamples as OpSamples
    from xcheck.reports import render as render
    from xcheck.reports.bundle import bundle as bundle
    from xcheck.stages.base import Stage as Stage
    from xcheck.tour import demo as demo
    from xcheck.workflows.build import build as build
    from xcheck.workflows.calibrate import calibrate as calibrate
    from xcheck.workflows.compare import compare as compare
    from xcheck.workflows.discover import discover as discover
    from xcheck.workflows.doctor import doctor as doctor
    from xcheck.workflows.explain import explain as explain
    from xcheck.workflows.export import export as export
    from xcheck.workflows.import_results import import_results as import_results
    from xcheck.workflows.inputs import inputs as inputs
    from xcheck.workflows.layers import layers as layers
    from xcheck.workflows.manage import list as list
    from xcheck.workflows.manage import rm as rm
    from xcheck.workflows.manage import show as show
    from xcheck.workflows.manage import tag as tag
    from xcheck.workflows.merge import merge as merge
    from xcheck.workflows.profile import profile as profile
    from xcheck.workflows.recorder import Recorder as Recorder
    from xcheck.workflows.recorder import record as record
    from xcheck.workflows.run import run as run
    from xcheck.workflows.runtimes import runtimes as runtimes
    from xcheck.workflows.sweep import sweep as sweep


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'xcheck' has no attribute {name!r}")
    return getattr(importlib.import_module(f"xcheck.{_MODULES[name]}"), name)


def __dir__() -> tuple[str, ...]:
    return (*_MODULES, "__version__")
