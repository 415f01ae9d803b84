"""CUDA's streams and events, as far as they decide when received data may be read.

The CPU computes at once, so it plays the compute stream. Data that arrives on another stream
stays poisoned until the compute stream has waited for an event recorded after it.
"""

import threading
from contextlib import contextmanager

_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.deliveries = []

    def deliver(self, delivery):
        if self is COMPUTE:
            delivery()
        else:
            self.deliveries.append(delivery)

    def wait_event(self, event):
        for delivery in event.deliveries:
            self.deliver(delivery)


class Event:
    def __init__(self):
        self.deliveries = []

    def record(self, stream):
        self.deliveries = list(stream.deliveries)

    def wait(self, stream):
        stream.wait_event(self)


COMPUTE = Stream()


def current_stream():
    return getattr(_thread, "stream", COMPUTE)


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def use_stream(stream):
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)
