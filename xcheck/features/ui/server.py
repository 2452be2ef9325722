"""Serves the pages on loopback. It has no route to a file, and none that writes."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlencode

import flask
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from xcheck.features.ui.pages import HOME, respond
from xcheck.records.errors import InputError

LOOPBACK, _USUAL_PORT = "127.0.0.1", 8765
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _SilentHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def application(repo: Path) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["TRUSTED_HOSTS"] = [LOOPBACK, "localhost"]  # or a foreign page could rebind its name to this machine

    @app.get("/", defaults={"kind": ""})
    @app.get("/<path:kind>")
    def page(kind: str) -> flask.Response:
        parameters = {key: values[-1] for key, values in flask.request.args.lists()}
        found = respond(repo, kind or HOME, parameters, _address, is_static=False)
        return flask.Response(found.html, found.status, _HEADERS, mimetype="text/html")

    return app


def open_server(repo: Path, port: int | None) -> BaseWSGIServer:
    """The socket is made here, since werkzeug would end the process over a taken port."""
    try:
        listener = socket.create_server((LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return open_server(repo, 0)
        why = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {why}. Choose another, or leave --port out.") from None
    with listener:
        host, chosen = listener.getsockname()
        return make_server(host, chosen, application(repo), True, request_handler=_SilentHandler, fd=listener.fileno())


def _address(kind: str, parameters: Mapping[str, str]) -> str:
    return f"/{'' if kind == HOME else kind}{'?' * bool(parameters)}{urlencode(parameters, errors='replace')}"
