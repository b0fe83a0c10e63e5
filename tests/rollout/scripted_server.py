"""An OpenAI-compatible server on loopback that gives scripted replies, and keeps the requests."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def says(text=None, *calls, finish="stop", tokens=100):
    """A call is a tool's name and its arguments, which are sent as they are if they are text."""
    tool_calls = [
        {
            "id": f"id{number}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for number, (name, given) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": tool_calls or None}
    return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": {"total_tokens": tokens}}


def fails(status, message):
    return status, {"error": {"message": message}}


@contextmanager
def serving(*script):
    """A step is a status and a body, or the seconds for which to say nothing. The last is repeated."""
    steps = list(script)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.keys.append(self.headers["Authorization"])
            step = steps.pop(0) if len(steps) > 1 else steps[0]
            if isinstance(step, float):
                time.sleep(step)
                return
            status, body = step
            data = json.dumps(body).encode()
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.keys, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
