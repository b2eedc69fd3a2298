"""A server as people write them with http.server: one thread, a backlog of 5, no Content-Length.

Run it with its port. A request's JSON may set `seconds` of work, and `crash` to die in mid-reply.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        script = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(script.get("seconds", 0))
        self.send_response(script.get("status", 200))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"usage": {"completion_tokens": 20},')
        time.sleep(0.05)
        if script.get("crash"):
            os._exit(1)
        self.wfile.write(b'"pid": %d}' % os.getpid())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
