"""Finds the execution providers that the user asked for: built into onnxruntime, or plug-ins."""

from __future__ import annotations

import functools
import importlib
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xcheck.records.errors import InputError, did_you_mean
from xcheck.records.options import as_list, with_prefix

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"


def is_called(provider: str, name: str) -> bool:
    return provider.lower() in (name.lower(), f"{name}{_SUFFIX}".lower())


def add_providers(settings: Any, options: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The providers' full names, and the arguments that give them to a session. A plug-in goes into `settings`."""
    names, provider_options = as_list(options["providers"]) or [CPU], with_prefix(options, "provider.")
    if library := options["provider-library"] or _installed_plugin(names[0]):
        device = _choose_device(library, [name for name in names if not is_called(CPU, name)], options)
        settings.add_provider_for_devices([device], provider_options)
        return [device.ep_name], {}
    if options["provider-device"]:
        raise InputError("-o provider-device chooses among a plug-in's devices. Add -o provider-library=FILE.")
    providers = [_built_in(name) for name in names]
    if provider_options and providers[0] == CPU:
        raise InputError("-o provider.KEY sets an option of an accelerator's provider. Name it with -o providers=...")
    return providers, {"providers": [(providers[0], provider_options), *providers[1:]]}


def cause(error: Exception) -> str:
    """onnxruntime's message, without the place in its source."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)? ", "", str(error))
    return " ".join(text.split()).rstrip(".")


def _built_in(name: str) -> str:
    import onnxruntime

    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if is_called(provider, name):
            return provider
    raise InputError(
        f"This onnxruntime has no provider {name}; it has {', '.join(available)}."
        f"{did_you_mean(name, [provider.removesuffix(_SUFFIX) for provider in available])} "
        f"{_cure_for_missing_provider()}"
    )


def _cure_for_missing_provider() -> str:
    from importlib.metadata import distributions

    builds = {
        found.metadata["Name"]
        for found in distributions()
        if any(file.parts[:2] == ("onnxruntime", "capi") for file in found.files or ())
    }
    if len(builds) > 1:
        names = sorted(builds)
        return (
            f"{' and '.join(names)} are installed together for {sys.executable}, and overwrite each other's files. "
            f"Remove them with `{shlex.quote(sys.executable)} -m pip uninstall {' '.join(names)}`, install only "
            "the one that you want, and keep xcheck in an environment of its own. --python reaches this one."
        )
    return (
        "Give --python an environment with a build that holds it, such as onnxruntime-gpu; or install its plug-in, "
        "or name a library with -o provider-library=FILE."
    )


@functools.cache  # once registered, a plug-in may be listed among the providers that are built in
def _installed_plugin(name: str) -> str | None:
    """The library of a plug-in from pip, such as onnxruntime-qnn or onnxruntime-ep-openvino."""
    import onnxruntime

    short = name.lower().removesuffix(_SUFFIX.lower())
    if not short.isalnum() or any(is_called(provider, name) for provider in onnxruntime.get_available_providers()):
        return None
    for package in (f"onnxruntime_ep_{short}", f"onnxruntime_{short}"):
        try:
            return str(importlib.import_module(package).get_library_path())
        except (ImportError, AttributeError):
            continue
    return None


def _choose_device(library: str, names: list[str], options: Mapping[str, Any]) -> Any:
    offered = [(device, device.device.type.name.lower()) for device in _register(library)]
    for device, kind in offered:
        if options["provider-device"] in (None, kind) and all(is_called(device.ep_name, name) for name in names):
            return device
    found = ", ".join(f"{device.ep_name} on a {kind}" for device, kind in offered) or "no device"
    raise InputError(
        f"The plug-in {library} offers {found} on this machine. "
        "Check its drivers, and the options providers and provider-device."
    )


@functools.cache  # a process registers a plug-in once, however many sessions use it
def _register(library: str) -> list[Any]:
    import onnxruntime

    # Some plug-ins take the name that they are registered under, and onnxruntime treats some names specially.
    short = re.sub(r"^(lib)?onnxruntime_providers_|_plugin$", "", Path(library).name.partition(".")[0])
    before = {device.ep_name for device in onnxruntime.get_ep_devices()}
    try:
        onnxruntime.register_execution_provider_library(short.upper() + _SUFFIX, library)
    except Exception as error:
        raise InputError(f"Cannot load the provider library {library}: {cause(error)}. Check the path.") from None
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name not in before]
