"""Reset a replica's links from outside, as a network would, with no need for privileges."""

import os
import socket
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from cluster.transport.link import Link


def reset_a_link(folder, process, choice):
    """Reset one of the links of `process`, chosen by the number `choice`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(str(choice).encode(), _address(folder, process.pid))


def listen(folder):
    """In a replica. It listens from its first link on, so other processes do not."""
    links, make_link = weakref.WeakSet(), Link.__init__
    listener = threading.Thread(target=_reset_on_request, args=(folder, links), daemon=True)

    def remember(link, *streams):
        make_link(link, *streams)
        links.add(link)
        if listener.ident is None:
            listener.start()

    Link.__init__ = remember


def _reset_on_request(folder, links):
    requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    requests.bind(_address(folder, os.getpid()))
    while True:
        choice = int(requests.recv(32))
        with suppress(OSError, RuntimeError, ZeroDivisionError):  # It closed meanwhile.
            still_open = [link for link in links if not link.closed]
            fd = still_open[choice % len(still_open)]._writer.get_extra_info("socket").fileno()
            with socket.socket(fileno=os.dup(fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def _address(folder, pid):
    return f"\0{Path(folder).name}-link-resets-{pid}"
