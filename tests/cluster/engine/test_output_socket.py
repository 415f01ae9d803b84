import asyncio
import select

import pytest
import zmq
import zmq.asyncio

from cluster.engine.output_socket import read_directly
from tests.cluster.stand_ins import eventually


@pytest.fixture
async def sockets(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('zmq') / 's'}"
    context = zmq.Context()
    client, core = zmq.asyncio.Context(context).socket(zmq.PULL), context.socket(zmq.PUSH)
    client.bind(address)
    core.connect(address)
    read_directly(client)
    yield client, core
    client.close(linger=0)
    core.close(linger=0)


async def read(client):
    return [frame.bytes for frame in await client.recv_multipart(copy=False)]


async def test_messages_arrive_whole_and_in_order_whether_or_not_the_reader_waits(sockets):
    client, core = sockets
    messages = [[b"step %d" % n, *[b"tensor" * 20_000] * (n % 3)] for n in range(300)]

    def step():
        for message in messages:
            core.send_multipart(message)

    first = asyncio.create_task(read(client))
    await asyncio.sleep(0)
    stepping = asyncio.create_task(asyncio.to_thread(step))
    assert [await first, *[await read(client) for _ in messages[1:]]] == messages
    await stepping


async def test_a_message_that_nobody_waits_for_is_kept_and_does_not_spin_the_loop(sockets):
    client, core = sockets
    waiting = asyncio.create_task(read(client))
    await asyncio.sleep(0)
    waiting.cancel()
    core.send(b"unread")

    select.select([client.fileno()], [], [], 10)
    await eventually(lambda: not select.select([client.fileno()], [], [], 0)[0])
    assert await read(client) == [b"unread"]


async def test_closing_the_socket_takes_it_out_of_the_event_loop(sockets):
    client, core = sockets
    core.send(b"step")
    await read(client)
    descriptor = client.fileno()
    client.close(linger=0)
    assert client.closed
    assert not asyncio.get_running_loop().remove_reader(descriptor)
