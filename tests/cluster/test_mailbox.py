import asyncio

import pytest

from cluster.mailbox import Mailbox, Wakeup


async def test_items_arrive_in_order_whether_or_not_the_reader_waits():
    mailbox = Mailbox()
    reading = asyncio.create_task(mailbox.get())
    await asyncio.sleep(0)
    for item in "abc":
        mailbox.put(item)
    assert [await reading, await mailbox.get(), await mailbox.get()] == ["a", "b", "c"]


@pytest.mark.parametrize("put_first", [True, False])
async def test_a_cancelled_read_loses_no_item(put_first):
    mailbox = Mailbox()
    reading = asyncio.create_task(mailbox.get())
    await asyncio.sleep(0)
    steps = [lambda: mailbox.put("a"), reading.cancel]
    for step in steps if put_first else reversed(steps):
        step()
    with pytest.raises(asyncio.CancelledError):
        await reading
    assert await mailbox.get() == "a"


async def test_an_offered_item_takes_the_shortcut_only_while_the_reader_waits():
    mailbox, taken = Mailbox(), []
    mailbox.shortcut = taken.append
    reading = asyncio.create_task(mailbox.get())
    await asyncio.sleep(0)
    mailbox.offer("a")
    mailbox.put("b")
    mailbox.offer("c")
    assert (taken, await reading, await mailbox.get()) == (["a"], "b", "c")


async def test_a_reader_that_is_cancelled_takes_nothing_more():
    mailbox, taken = Mailbox(), []
    mailbox.shortcut = taken.append
    reading = asyncio.create_task(mailbox.get())
    await asyncio.sleep(0)
    reading.cancel()
    mailbox.offer("a")
    assert (taken, await mailbox.get()) == ([], "a")


async def test_a_wait_that_was_woken_early_leaves_no_timer_to_wake_the_next():
    wakeup = Wakeup()
    asyncio.get_running_loop().call_soon(wakeup.wake)
    await wakeup.wait_at_most(0.01)
    waiting = wakeup.wait()
    await asyncio.sleep(0.03)
    assert not waiting.done()
