"""A bad client loses its connection, and nobody else anything."""

import contextlib
import re
import resource
import socket
import struct
from pathlib import Path

import pytest
from harness import DEADLINE_SECONDS, SANITIZED, eventually

HELLO = b"\x00\xce\xf7\x85\x3c"
SET, GET, ADD, WAIT, PING = b"\x01", b"\x03", b"\x04", b"\x06", b"\x0d"
MIB = 1 << 20


def number(value):
    return struct.pack("<Q", value)


def string(data):
    return number(len(data)) + data


def connect(server, first_bytes=HELLO):
    client = socket.create_connection(("127.0.0.1", server.port), DEADLINE_SECONDS)
    client.sendall(first_bytes)
    return client


def served(client):
    with contextlib.suppress(ConnectionError):
        client.sendall(PING + b"here")
        return client.recv(4, socket.MSG_WAITALL) == b"here"
    return False


def hung_up(client):
    with contextlib.suppress(ConnectionError):
        return client.recv(1) == b""
    return True


def peak_memory(server):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


@pytest.mark.parametrize(
    "nonsense",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01",
        b"\x00\xde\xad\xbe\xef",
        HELLO + HELLO,
        HELLO + b"\x63",
        HELLO + GET + number(1 << 62),
        HELLO + SET + string(b"key") + number(8 * MIB + 1),
        HELLO + WAIT + number(1 << 40),
        HELLO + SET + string(b"text") + string(b"abc") + ADD + string(b"text") + number(1),
    ],
    ids=["http", "tls", "magic", "two-hellos", "operation", "key", "value", "count", "add-to-text"],
)
def test_nonsense_ends_only_that_connection(serve, nonsense):
    server = serve()
    waiter = connect(server, HELLO + WAIT + number(1) + string(b"go"))
    assert hung_up(connect(server, nonsense))
    writer = connect(server, HELLO + SET + string(b"go") + string(b""))
    assert waiter.recv(1) == b"\x00"
    assert served(writer)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's own memory hides the server's")
def test_clients_that_never_read_cost_little_memory(serve):
    server = serve()
    good = connect(server, HELLO + SET + string(b"big") + string(bytes(8 * MIB)))
    assert served(good)
    deaf = [connect(server, HELLO + (GET + string(b"big")) * 1000) for _ in range(50)]
    for client in deaf:
        client.recv(1, socket.MSG_PEEK)
    assert served(good)
    assert peak_memory(server) < 100 * MIB


def test_a_client_that_sends_without_end_and_never_reads_is_dropped(serve):
    server = serve()
    good, flood = connect(server), connect(server)
    with pytest.raises(ConnectionError):
        for _ in range(400):
            flood.sendall((PING + b"ping") * (MIB // 5))
    assert served(good)


def test_half_requests_are_bounded_and_the_stalest_go_first(serve):
    server = serve()
    good = connect(server)
    halves = []
    for _ in range(100):
        halves.append(connect(server, HELLO + SET + string(b"key") + number(8 * MIB) + b"half"))
        assert served(good)
    assert hung_up(halves[0])
    halves[-1].sendall(bytes(8 * MIB - 4))
    assert served(halves[-1])


def test_out_of_descriptors_silent_connections_make_way(serve):
    server = serve(preexec_fn=limit_descriptors)
    good = connect(server)
    assert served(good)
    silent = [connect(server, b"") for _ in range(200)]
    assert served(connect(server))
    assert hung_up(silent[0])
    assert served(good)


def test_out_of_descriptors_clients_are_kept_and_newcomers_get_in_later(serve):
    server = serve(preexec_fn=limit_descriptors)
    clients = []
    while served(client := connect(server)):
        clients.append(client)
        assert len(clients) < 64
    assert len(clients) > 20
    assert all(map(served, clients))
    clients.pop().close()
    eventually(lambda: served(connect(server)), "room for a new client")
