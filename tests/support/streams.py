"""Read a server's event streams."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import httpx

from tests.support.server import wait_until

GREEDY = {"temperature": 0, "ignore_eos": True}


def events(response):
    """The JSON of each `data:` line."""
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def stream(server, path, body):
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        return list(events(response))


def complete(server, prompt, max_tokens, **body):
    """The first choice of a greedy completion, with its token ids."""
    body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True} | body
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


class Stream(threading.Thread):
    """A greedy completion that is read in the background."""

    def __init__(self, server, prompt, max_tokens, headers=None, **body):
        super().__init__(daemon=True)
        self.token_ids, self.error, self.finish_reason, self.report = [], None, None, None
        self._server, self._headers = server, headers
        self._body = GREEDY | {"prompt": prompt, "max_tokens": max_tokens} | body
        self._socket = None
        self.start()

    def run(self):
        body = self._body | {"stream": True, "return_token_ids": True}
        post = self._server.http.stream("POST", "/v1/completions", json=body, headers=self._headers)
        with post as response, suppress(httpx.TransportError):
            self._socket = response.extensions["network_stream"].get_extra_info("socket")
            if response.is_error:
                self.error = json.loads(response.read())["error"]
                return
            for event in events(response):
                self.error = event.get("error", self.error)
                for choice in event.get("choices", ()):
                    self.token_ids += choice["token_ids"] or []
                    self.finish_reason = choice["finish_reason"]
                    self.report = choice.get("adaptive_compute")

    def result(self):
        self.join()
        assert (self.error, self.finish_reason) == (None, "length")
        return self.token_ids

    def hang_up(self):
        wait_until(lambda: self._socket)
        if self.is_alive():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self.join()


@contextmanager
def traffic(server, streams, max_tokens, **body):
    """Streams that the block runs beside, and that are cut when it ends."""
    running = [Stream(server, f"load {index}", max_tokens, **body) for index in range(streams)]
    try:
        yield running
    finally:
        for each in running:
            each.hang_up()
