"""A threaded server may call the library, so no call changes anything that threads share."""

import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xcheck
from tests.features.sweep.support import HEAD, HEALTHY, make_project
from xcheck.engine.engine import Engine
from xcheck.engine.session import Session
from xcheck.records.errors import note, notes_to, quietly, warn

THREADS = 4


def test_calls_on_several_threads_share_nothing(tmp_path, models, drawings):
    for name, preprocess in (("a", "unit"), ("b", "unit,channels=bgr")):
        xcheck.run(models["float.onnx"], data=drawings, preprocess=preprocess, limit=12, name=name)
    files = [make_project(tmp_path / str(n))(HEAD, HEALTHY, 'postprocess = "hooks.py:clock"') for n in range(THREADS)]
    together = threading.Barrier(THREADS, timeout=120)

    def serve(file):
        page = xcheck.render(xcheck.compare("a", "b"), "html")
        return "<html" in page, [cell.status for cell in xcheck.sweep(file, dry_run=True).cells]

    serve(files[0])  # other packages add filters as they are imported
    folder, filters, content = os.getcwd(), warnings.filters, list(warnings.filters)  # noqa: PTH109

    def watched(number):
        notes, changed_in = [], set()

        def watch(frame, event, _):
            if event == "call" and (os.getcwd() != folder or warnings.filters is not filters):  # noqa: PTH109
                changed_in.add(frame.f_code.co_filename)

        with notes_to(notes.append):
            together.wait()
            sys.setprofile(watch)
            try:
                answer = serve(files[number])
            finally:
                sys.setprofile(None)
            note(f"from {number}")
            with quietly():
                together.wait()
                note("unheard")
        return answer, notes, changed_in

    with ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(watched, range(THREADS)))
    assert found == [((True, ["planned"]), [f"from {n}"], set()) for n in range(THREADS)]
    assert (Path.cwd(), warnings.filters) == (Path(folder), content)


def test_a_sessions_threads_are_as_quiet_as_their_caller(models, recwarn):
    notes = []
    with Session(Engine.choose(models["float.onnx"])) as session, notes_to(notes.append):
        list(session.map(note, ["one", "two"], jobs=2))
        with quietly():
            list(session.map(warn, ["three", "four"], jobs=2))
    assert (sorted(notes), list(recwarn)) == (["one", "two"], [])
