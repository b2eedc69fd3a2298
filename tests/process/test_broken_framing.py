"""A backend whose HTTP is broken."""

import socketserver
import threading

import pytest
import urllib3

from tests.support.dealer import eventually


def test_a_broken_chunk_is_the_backends_error(dealer):
    first_chunk_read = threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if not self.request.recv(1 << 16).startswith(b"POST"):
                return
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
                b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"
            )
            first_chunk_read.wait(30)
            self.wfile.write(b"no size\r\n")
            self.rfile.read()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        dealer.start({"models": {"a": {"url": f"http://127.0.0.1:{server.server_address[1]}"}}})
        reply = dealer.chat("a", stream=True)
        assert reply.read(1) == b"{"
        first_chunk_read.set()
        with pytest.raises(urllib3.exceptions.ProtocolError):
            reply.read()
        server.shutdown()
    assert eventually(lambda: dealer.metric("dealer_requests_total", outcome="backend_error")) == 1
