import html
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import xcheck
from tests.features.tracking.nights import BROKEN_FROM
from xcheck.features.ui.server import application, open_server

SCORES = np.random.default_rng(0).dirichlet(np.ones(6), 20)
HOSTILE = "<script>alert(1)</script>&\"'/../#?"


@pytest.fixture
def get(repo):
    client = application(repo).test_client()

    def page(address, status=200, **options):
        response = client.get(address, **options)
        assert response.status_code == status, response.text
        return response.text

    return page


def links(page):
    return [html.unescape(found).partition("#")[0] for found in re.findall(r'<a href="([^"]*)"', page)]


def crawl(get):
    pages, due = {}, ["/"]
    while due:
        if (address := due.pop()) not in pages and "sort=" not in address and "/?a=" not in address:
            pages[address] = get(address)
            due += links(pages[address])
    return pages


def test_every_link_leads_to_a_page_and_nothing_is_written(nights, get, repo):
    before, pages = repo.read_bytes(), crawl(get)
    assert {f"/experiment?id={night}" for night in nights} < pages.keys()
    assert "data:image/" in pages[f"/compare?a={nights[BROKEN_FROM - 1]}&b={nights[BROKEN_FROM]}"]
    assert "Time per op" in pages[f"/experiment?id={xcheck.show('reference').id}"]
    assert repo.read_bytes() == before


def test_the_table_is_searched_filtered_and_sorted(nights, get):
    def listed(**parameters):
        return re.findall(r'href="/experiment\?id=(\w+)"', get("/", query_string=parameters))

    assert listed(q="NPU port") == nights[::-1]
    assert listed(where="meta.sdk = '2.2' and verdict = 'pass'", sort="created") == nights[:BROKEN_FROM]
    assert listed(sort="p50_ms") == [each.id for each in xcheck.list(sort="latency_ms")]
    assert "column 7: It ends here" in get("/", query_string={"where": "top1 < "})


def test_names_and_notes_stay_text(get):
    np.save("scores.npy", SCORES)
    for _ in range(2):
        xcheck.import_results("scores.npy", name=HOSTILE, replace=True, note=HOSTILE, meta={"key": HOSTILE})
    xcheck.note(HOSTILE, HOSTILE)
    pages = [*crawl(get).values(), get("/", query_string={"q": HOSTILE, "where": HOSTILE})]
    assert sum(HOSTILE in html.unescape(page) for page in pages) >= 6
    assert not any("<script>alert" in page for page in pages)


@pytest.mark.parametrize(
    ("address", "status"),
    [
        *(("/xcheck.db", 404), ("/static/../xcheck.db", 404), ("/experiment", 400), ("/experiment?id=x", 400)),
        *(("/compare?a=a&b=a&delta=much", 400), ("/history?name=x", 400), ("/sweep?file=x", 400)),
        *(("/series?page=0", 400), ("/profile?a=a&b=a", 400), ("/experiment?id=%ff%00", 400)),
    ],
)
def test_a_wrong_address_says_why(store, get, address, status):
    store("a", SCORES)
    assert "This page cannot be shown" in get(address, status)


def test_only_loopback_names_and_reading_are_served(get, repo):
    assert "No experiments yet" in get("/", headers={"Host": "127.0.0.1:8765"})
    assert "No experiments" not in get("/", 400, headers={"Host": "rebound.example"})
    assert application(repo).test_client().post("/").status_code == 405
    assert not repo.exists()


def test_no_hook_and_no_model_runs(models, drawings, get, monkeypatch):
    Path("hook.py").write_text("open('ran', 'w').close()\ndef after(outputs):\n    return outputs\n")
    xcheck.run(models["float.tflite"], drawings, preprocess="unit", limit=8, postprocess="hook.py:after", name="a")
    xcheck.run(models["float.tflite"], like="a", preprocess="unit,channels=bgr", name="b")
    Path("ran").unlink()
    monkeypatch.setattr("xcheck.engine.engine.Engine.open", lambda *_, **__: pytest.fail("A model was opened"))
    assert "Flagged frames" in get("/compare?a=a&b=b")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_sweep_has_its_table(models, drawings, get):
    for name in ("float.tflite", "float.onnx"):
        shutil.copyfile(models[name], name)
    ports = (
        '[[port]]\nmodel = "float.onnx"\n[[port]]\nmodel = "float.onnx"\nname = "bgr"\npreprocess = "unit,channels=bgr"'
    )
    Path("n.toml").write_text(f'data = "{drawings}"\npreprocess = "unit"\n[reference]\nmodel = "float.tflite"\n{ports}')
    result, page = xcheck.sweep("n.toml"), crawl(get)["/sweep?file=n.toml"]
    assert "1 of 2 ports passed, 1 failed" in page
    assert {f"/experiment?id={cell.id}" for cell in (*result.cells, *result.references)} <= set(links(page))


def test_a_static_site_is_whole_and_replaces_only_its_own_files(nights, cli):
    cli("ui", "--output", "site")
    Path("site/notes.html").write_text("Mine")
    xcheck.rm(nights[0])
    cli("ui", "--output", "site")
    pages = {path.name: path.read_text() for path in Path("site").iterdir()}
    assert pages.pop("notes.html") == "Mine"
    assert {link for page in pages.values() for link in links(page)} == pages.keys()
    assert not any(nights[0][:8] in page for page in pages.values())


def test_bad_options(cli):
    assert "Name a folder" in cli("ui", "--output", "x.html", status=2).err
    Path("index.html").write_text("Mine")
    assert "would be overwritten" in cli("ui", "--output", ".", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in cli("ui", "--port", taken.getsockname()[1], status=2).err
    assert "between 0 and" in cli("ui", "--port", 70_000, status=2).err


def test_the_command_serves_on_loopback_until_it_is_stopped():
    command = [sys.executable, "-m", "xcheck", "ui", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", server.stderr.readline())[1])
            with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as answer:
                connection.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
                assert b"No experiments yet" in answer.read()
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


@pytest.mark.parametrize("is_static", [False, True])
def test_chromium_goes_from_the_table_to_a_broken_frame(nights, toolchain, repo, is_static):
    server = open_server(repo, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if is_static:
        xcheck.ui(output="site")
    home = f"{Path('site').absolute().as_uri()}/" if is_static else f"http://127.0.0.1:{server.port}/"
    command = [toolchain("browser"), Path(__file__).with_name("walk.py"), toolchain("browser", program="chromium")]
    finished = subprocess.run([*command, home + "index.html" * is_static], capture_output=True, text=True)
    server.shutdown()
    assert finished.returncode == 0, finished.stderr
    seen = json.loads(finished.stdout)
    assert seen["problems"] == []
    assert all(url.startswith(home) for url in seen["requests"])
    assert max(seen["widths"]) <= 360
    assert (seen["found"], seen["fastest"]) == (len(nights), "reference")
    worst = xcheck.compare(nights[BROKEN_FROM - 1], nights[BROKEN_FROM]).flagged[0].frame
    assert (seen["frame"], seen["picture"] > 0, seen["is_in_view"]) == (worst, True, True)
    assert is_static or seen["picked"].endswith("port against reference")
