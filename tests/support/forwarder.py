"""`python forwarder.py PORT TO_PORT LOG WORDS...`: a server that is quick to start and stop.

It passes connections on to a real one on this machine, and adds WORDS to the file LOG.
"""

import asyncio
import sys
from contextlib import suppress


async def copy(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def forward(port, to_port):
    async def connected(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", to_port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await asyncio.start_server(connected, "127.0.0.1", port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    port, to_port, log, *words = sys.argv[1:]
    with open(log, "a") as lines:
        print(*words, file=lines)
    asyncio.run(forward(int(port), int(to_port)))
