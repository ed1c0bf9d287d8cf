"""A server for `Gym.connect` inside this process, and a proxy in front of it that misbehaves on request."""

import json
import threading
from contextlib import asynccontextmanager, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal

from taskbay import Bay
from taskbay.surfaces import http
from taskbay.surfaces.access import Access

TOKEN = "operator"


def started(gym, task, **limits):
    env = gym.tool_env(**limits)
    env.reset(task)
    return env


@contextmanager
def gym_server(*sources, **settings):
    """Gives its `url`, `token` and `bay`, and the `portal` to its event loop."""

    @asynccontextmanager
    async def serve():
        with http.listen("127.0.0.1", 0) as listener:
            async with (
                Bay.open(*sources, **settings) as bay,
                http.serving(bay, listener, Access("127.0.0.1", TOKEN)) as base,
            ):
                yield bay, base

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serve()) as (bay, base):
        yield SimpleNamespace(url=f"{base}/mcp", token=TOKEN, bay=bay, portal=portal)


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        proxy, size = self.server, int(self.headers["Content-Length"])
        if size > proxy.max_body or not self.path.startswith("/prefix/"):
            self.send_error(413 if size > proxy.max_body else 404)
            return
        body = self.rfile.read(size)
        fault = proxy.faults.pop(0) if proxy.faults else proxy.usual_fault
        proxy.requests.append(json.loads(body))
        self.close_connection = fault is not None
        if fault == "before":
            return
        if fault == "late":
            proxy.held.append(lambda: self._forward(body).read())
            return
        response = self._forward(body, fault)
        if fault == "gateway":
            self.send_error(502)
        elif response and fault != "after":
            content = response.read()
            self.send_response(response.status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for part in (content[:5], content[5:], b"")[: 1 if fault == "half-reply" else 3]:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))

    def _forward(self, body, fault=None):
        upstream = HTTPConnection(self.server.upstream)
        headers = {**self.headers, "Connection": "close"}
        sent = body[:-9] if fault == "half-request" else body
        upstream.request("POST", self.path.removeprefix("/prefix"), sent, headers)
        if fault in ("half-request", "during"):
            upstream.close()
            return None
        return upstream.getresponse()

    def log_message(self, *_):
        pass


@contextmanager
def faulty_proxy(url, tls=None):
    """Serves `url` under /prefix. Each of its `faults` is for one request, and `usual_fault` for the rest."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        vars(proxy).update(faults=[], usual_fault=None, requests=[], held=[], max_body=2**30)
        proxy.upstream = urlsplit(url).netloc
        proxy.url = f"{'https' if tls else 'http'}://localhost:{proxy.server_port}/prefix/mcp"
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
