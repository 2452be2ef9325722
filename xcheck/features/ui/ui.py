"""`ui`: serves the site, or writes it."""

import threading
import webbrowser
from pathlib import Path

from xcheck.features.ui.static import StaticSite
from xcheck.records.errors import InputError, counted, note
from xcheck.records.experiment import PathLike
from xcheck.store.connection import locate
from xcheck.store.repo import Repo

_HIGHEST_PORT = 65_535


def ui(
    *, port: int | None = None, no_browser: bool = False, output: PathLike | None = None, repo: PathLike | None = None
) -> None:
    """Serve until interrupted, or write a static site to `output`. The arguments are the options of `xcheck ui`."""
    path = locate(repo)
    if port is not None and output is not None:
        raise InputError("--output writes files and serves nothing. Drop --port, or --output.")
    if port is not None and not 0 <= port <= _HIGHEST_PORT:
        raise InputError(f"--port must lie between 0 and {_HIGHEST_PORT}, not {port}.")
    if path.exists():
        with Repo(path):  # so that a file which is no repo is refused here, and not on every page
            pass
    if output is None:
        _serve(path, port, no_browser)
    else:
        pages = StaticSite(path, Path(output)).write()
        note(f"Wrote {counted(pages, 'page')}. Open {Path(output) / 'index.html'}")


def _serve(repo: Path, port: int | None, no_browser: bool) -> None:
    from xcheck.features.ui.server import LOOPBACK, open_server

    server = open_server(repo, port)
    address = f"http://{LOOPBACK}:{server.port}/"
    note(f"Serving {repo} at {address} until Ctrl-C.")
    if not no_browser:
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    server.serve_forever()
