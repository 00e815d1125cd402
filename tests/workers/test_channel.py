"""Sends that macOS refuses for want of room, where Linux would wait or give EAGAIN.

In XNU, `uipc_send` gives ENOBUFS for a full datagram socket, `sosend` does when buffers run out,
and `sosendcheck` gives EMSGSIZE for descriptors that do not fit in what is left of a stream.
"""

import errno
import os
import random
import socket

import pytest

from shardstream.workers import channel
from shardstream.workers.pool import Pool
from tests.support.tasks import call, counting, counts

pytestmark = pytest.mark.usefixtures("leak_check")


@pytest.mark.parametrize("side", ["trainer", "worker"])
def test_refused_sends_change_nothing(side, monkeypatch):
    def refuse_sends(patch):
        draws = random.Random(0)

        def refusing(send, errors):
            def attempt(*arguments):
                if draws.random() < 0.6:
                    number = draws.choice(errors)
                    raise OSError(number, os.strerror(number))
                return send(*arguments)

            return attempt

        kind = socket.socket
        patch(kind, "send", refusing(kind.send, [errno.ENOBUFS]))
        patch(kind, "sendmsg", refusing(kind.sendmsg, [errno.ENOBUFS, errno.EMSGSIZE]))
        return ()

    def in_a_file(task, ballast=bytes(5000)):
        return lambda allocate: ballast and task(allocate)

    with Pool(call, 1) as pool:
        if side == "trainer":
            refuse_sends(monkeypatch.setattr)
        else:
            list(pool.submit(lambda _: refuse_sends(setattr)))
        for size in range(0, 400_000, 50_000):
            tasks = counting(3, size), in_a_file(counting(4, size))
            handles = [pool.submit(task) for task in tasks]
            assert [counts(handle) for handle in handles] == [[0, 1, 2], [0, 1, 2, 3]]
        assert pool.restarts == 0


def test_a_datagram_that_can_never_fit_is_not_tried_again():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    size = ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) + 1
    with ours, theirs, pytest.raises(OSError, match=os.strerror(errno.EMSGSIZE)):
        channel.send(ours, bytes(size), [])
