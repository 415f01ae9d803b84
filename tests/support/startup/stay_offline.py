"""In a server under test: record and refuse any attempt to leave the machine."""

import ipaddress
import os
import socket
import sys

_OWN_NAMES = (None, "", "localhost", socket.gethostname())


def _is_this_machine(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in _OWN_NAMES
    return address.is_loopback or address.is_unspecified


def _audit(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not _is_this_machine(host):
        with open(os.environ["OFF_MACHINE_LOG"], "a") as log:
            log.write(f"{event} {host} from {sys.argv[:2]}\n")
        raise OSError(f"{host} is off this machine")


sys.addaudithook(_audit)
