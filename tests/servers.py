"""Stand-ins for servers, on loopback. Each records the requests that it gets."""

import contextlib
import io
import json
import re
import threading

from werkzeug import Request, Response, serving


class _Quiet(serving.WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    """It answers with a WSGI `app`, or else from `routes`: patterns for "METHOD /path", each with its content."""

    def __init__(self, app=None):
        self.requests, self.routes, self._app = [], {}, app or self._route
        self._server = serving.make_server("127.0.0.1", 0, self._record, threaded=True, request_handler=_Quiet)
        self.host = f"127.0.0.1:{self._server.port}"
        self.url = f"http://{self.host}"

    @property
    def unsafe(self):
        """The requests whose method may write."""
        return [line for line, _ in self.requests if not line.startswith(("GET ", "HEAD "))]

    def _record(self, environ, respond):
        body = Request(environ).get_data()
        self.requests.append((f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}", body))
        environ.pop("wsgi.input_terminated", None)
        return self._app(environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}, respond)

    def _route(self, environ, respond):
        request = Request(environ)
        line = f"{request.method} {request.full_path}"
        found = next((each for pattern, each in self.routes.items() if re.match(pattern, line)), Response(status=404))
        found = found(request) if callable(found) and not isinstance(found, Response) else found
        if not isinstance(found, Response):
            found = (
                Response(found) if isinstance(found, str) else Response(json.dumps(found), mimetype="application/json")
            )
        return found(environ, respond)


@contextlib.contextmanager
def running(app=None):
    server = Server(app)
    threading.Thread(target=server._server.serve_forever, daemon=True).start()
    yield server
    server._server.shutdown()
