"""A folder served over HTTP and HTTPS on loopback, as any name under .test."""

import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support import machine


class Handler(SimpleHTTPRequestHandler):
    def do_POST(self):
        """Answers with the names of the request's headers, and the first chunk of its body."""
        chunk = self.rfile.read(int(self.rfile.readline(), 16)).decode()
        self.rfile.read(len("\r\n0\r\n\r\n"))
        body = " ".join([*self.headers, chunk]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """Clients are cut off on purpose."""


@contextmanager
def serve(folder):
    """Gives `port`, `tls_port` and the `certificate`, which is for a.test and is its own authority."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test -days 2"
    options = ["-addext", "subjectAltName=DNS:a.test", "-keyout", key, "-out", certificate]
    subprocess.run(
        [machine.require_program("openssl"), *command.split(), *options], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ExitStack() as stack:
        plain, secure = (
            stack.enter_context(Server(("127.0.0.1", 0), partial(Handler, directory=folder)))
            for _ in range(2)
        )
        secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
        for server in (plain, secure):
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
        yield SimpleNamespace(
            port=plain.server_port, tls_port=secure.server_port, certificate=certificate.read_text()
        )
