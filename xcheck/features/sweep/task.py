"""The work of one job, as a program: build, run and calibrate, into the job's own repo."""

import contextlib
import faulthandler
import os
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import xcheck
from xcheck.features.sweep import folder as files
from xcheck.features.sweep.folder import Order, Outcome
from xcheck.records.errors import ToolTimeoutError, XcheckError, XcheckWarning

_INTERRUPTED = 130


def perform(folder: Path, order: Order) -> Outcome:
    repo, arguments = folder / files.REPO, order.run
    if order.snapshot:
        shutil.copyfile(folder.parent / order.snapshot / files.REPO, repo)
    if order.build:
        arguments["model"] = xcheck.build(arguments["model"], **order.build).model
    experiment = xcheck.run(**arguments, like=order.like, repo=repo)
    if order.calibrate:
        xcheck.calibrate(experiment, **order.calibrate, allow_code=True, repo=repo)  # this very job named that code
    return Outcome("complete", size_bytes=experiment.provenance.model_bytes)


def _attempt(folder: Path, order: Order) -> Outcome:
    try:
        os.chdir(order.folder)
        return perform(folder, order)
    except XcheckError as error:
        print(getattr(error, "log", ""), f"Error: {error}", sep="\n", file=sys.stderr)
        return Outcome("timeout" if isinstance(error, ToolTimeoutError) else "failed", str(error))
    except MemoryError:
        return Outcome("failed", "It ran out of memory. Use smaller batches, or fewer --jobs.")
    except Exception as error:
        traceback.print_exc()
        return Outcome("failed", f"{type(error).__name__}: {error}")


def main(folder: Path) -> int:
    order = files.read(folder / files.ORDER, Order)
    sys.argv = ["xcheck", "sweep", order.file]  # for the record
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faulthandler.enable(all_threads=False)
    if hasattr(faulthandler, "register"):  # the log of a job that is stopped shows where it was
        faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    with contextlib.suppress(OSError):  # when memory runs out, Linux should end this job rather than the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", XcheckWarning)
            report = _attempt(folder, order)
    except KeyboardInterrupt:
        return _INTERRUPTED
    ours = dict.fromkeys(str(warning.message) for warning in caught if warning.category is XcheckWarning)
    report.warnings = tuple(ours)
    files.write(folder / files.REPORT, report)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
