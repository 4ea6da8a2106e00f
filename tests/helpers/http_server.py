"""The service on an ephemeral loopback port, in a thread of the test process."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import quote

import uvicorn

from influence.serving import create_app


class Client:
    def __init__(self, port, service):
        self.port = port
        self.service = service

    def send_request(self, method, path, body=None, headers=None):
        """Return the response's status, and its body as JSON or else as text."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"} | (headers or {}))
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def get(self, path, headers=None):
        return self.send_request("GET", path, headers=headers)

    def post(self, path, rows, headers=None):
        return self.send_request("POST", path, json.dumps(rows), headers)

    def recommend_items(self, user, top=10):
        status, body = self.get(f"/users/{quote(str(user), safe='')}/recommendations?top={top}")
        assert status == 200, body
        return body["items"]


@contextmanager
def start_server(*arguments, **options):
    """Serve `create_app(*arguments, **options)`, and yield a `Client`."""
    app = create_app(*arguments, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            client = Client(listener.getsockname()[1], app.state.service)
            client.get("/health")
            yield client
        finally:
            server.should_exit = True
            thread.join()


def predict_items(model, tables, user, top=10):
    """Return what `predict` gives for `user`, in the form of a response."""
    return model.predict(*tables, user=user, top=top, reasons=False)[["item", "probability"]].to_dicts()
