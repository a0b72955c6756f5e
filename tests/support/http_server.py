"""An HTTP file server on loopback, with fault injection."""

import hashlib
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class FileHandler(BaseHTTPRequestHandler):
    """Serves the files of a `FakeHttpServer`, with conditional requests and injected faults."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests.append((path, dict(self.headers)))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int) or path not in server.files:
            return self.respond(fault or 404)
        if isinstance(body := server.files[path], str):
            return self.respond(302, {"Location": body})
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        headers = {"ETag": etag} if server.modified is None else {"Last-Modified": server.modified}
        validator = self.headers.get("If-None-Match") or self.headers.get("If-Modified-Since")
        if validator in headers.values():
            return self.respond(304)
        return self.respond(200, headers, body, is_truncated=fault == "truncated")

    def respond(self, status, headers=None, body=b"", is_truncated=False):
        """Send a response. If `is_truncated`, send half of `body` under the full Content-Length."""
        self.server.statuses.append(status)
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if is_truncated else body)


class FakeHttpServer(ThreadingHTTPServer):
    """A server at `url` that records its `requests` and response `statuses`.

    `files` maps a path to its bytes, or to a URL to redirect to. Each request pops one item of `faults`: an HTTP
    status, "truncated" for a truncated body, or None. Responses have an ETag, or Last-Modified if `modified` is set.
    """

    def __init__(self, certificate):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.files, self.faults, self.requests, self.statuses = {}, [], [], []
        self.modified = None
        scheme = "https" if certificate else "http"
        self.url = f"{scheme}://127.0.0.1:{self.server_port}"
        if certificate:
            tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls_context.load_cert_chain(certificate)
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)

    def handle_error(self, request, address):
        pass


def serve_http(certificate=None):
    """Return a context manager that runs a `FakeHttpServer`, over TLS if `certificate` is a PEM file."""
    return serve_in_thread(FakeHttpServer(certificate))


@contextmanager
def serve_in_thread(server):
    """Yield `server` while a background thread handles its requests, and close it on exit."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
