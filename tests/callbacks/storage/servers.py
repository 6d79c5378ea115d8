"""An S3 server and a web server on loopback, which a test can slow, fill, stop and empty."""

import io
import logging
import socket
import threading
from contextlib import contextmanager
from email.utils import formatdate
from functools import cache
from pathlib import Path

import botocore.loaders
import certifi
import fsspec
from werkzeug.serving import make_server

SECRET = "dummy-secret-of-the-store"
shared_loader = cache(botocore.loaders.create_loader)


@contextmanager
def serving(app):
    """The URL of a WSGI application."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def closed_port():
    """The URL of a port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def use_s3_at(endpoint, monkeypatch, tmp_path):
    """Point every S3 client at `endpoint`, with dummy credentials and none of this machine's settings."""
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    settings |= {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}
    settings |= dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
    # Each new client would spend a third of a second on parsing S3's description and all of certifi's certificates.
    monkeypatch.setattr("botocore.session.create_loader", shared_loader)
    end = "-----END CERTIFICATE-----\n"
    (tmp_path / ".one.pem").write_text(Path(certifi.where()).read_text().partition(end)[0] + end)
    settings["CA_BUNDLE"] = str(tmp_path / ".one.pem")
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fsspec.get_filesystem_class("s3").clear_instance_cache()


class S3:
    """moto behind `gate(method, path)`, which may hold a request up, or fail it by returning a status and a code."""

    DOWN, FULL, DENIED = (503, "ServiceUnavailable"), (507, "StorageFull"), (403, "AccessDenied")

    def __init__(self):
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        self.open()

    def open(self):
        self.gate = lambda method, path: None

    def fail(self, fault, method="", part=""):
        """From now on, fail the requests of this method whose path has this part."""
        self.gate = lambda used, path: fault if used.startswith(method) and part in path else None

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)))
        fault = self.gate(*request)
        if not fault:
            return self._moto(environ, start_response)
        start_response(f"{fault[0]} Failed", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{fault[1]}</Code><Message>It failed for {SECRET}</Message></Error>".encode()]


class Web:
    """Serves a folder, with an index. `failing` maps a file's name to the status that it gives."""

    def __init__(self, folder):
        self.folder, self.failing, self.requests, self.tells_time = folder, {}, [], True

    def __call__(self, environ, start_response):
        path = self.folder / environ["PATH_INFO"].lstrip("/")
        self.requests.append((environ["REQUEST_METHOD"], path.name, environ["QUERY_STRING"]))
        status, body, headers = self.failing.get(path.name, 200 if path.exists() else 404), b"", []
        if status == 200 and path.is_dir():
            links = (f'<a href="{each.name}{"/" * each.is_dir()}">' for each in path.iterdir())
            body, headers = "".join(links).encode(), [("Content-Type", "text/html")]
        elif status == 200:
            body, headers = path.read_bytes(), [("Content-Type", "application/octet-stream")]
            headers += [("Last-Modified", formatdate(path.stat().st_mtime, usegmt=True))] * self.tells_time
        start_response(f"{status} Answer", [*headers, ("Content-Length", str(len(body)))])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def downloads(self, name):
        return sum(request[:2] == ("GET", name) for request in self.requests)
