"""Ends this process as soon as another host's has died.

A collective with a dead host may wait until JAX misses its heartbeat, after 100 s, and JAX then
aborts with a native stack trace. So every host keeps a connection to host 0, which a death closes.
"""

import contextlib
import os
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import jax

from autopar.training.hosts import gather

_PATIENCE = 5.0  # seconds, for a connection
_LEAVING = b"done"  # any other four bytes are the number of a host that has died
_last_words = threading.Lock()


def give_up(cause: str) -> NoReturn:
    _last_words.acquire()  # a failed collective and a closed connection may tell of one death
    message = f"autopar: host {jax.process_index()} cannot go on, {cause}"
    print(f"{message}\nRun the command again on every host.", file=sys.stderr, flush=True)
    time.sleep(0.5 * (jax.process_index() == 0))  # JAX aborts the hosts that outlive host 0
    os._exit(1)  # on the usual way out, JAX waits minutes for the others


@contextlib.contextmanager
def watching_peers(coordinator: str | None) -> Iterator[None]:
    """All hosts must enter this. One that cannot reach host 0 is left to JAX's heartbeat."""
    if peers := _connect(coordinator) if jax.process_count() > 1 else {}:
        threading.Thread(target=_watch, args=(peers,), daemon=True).start()
    try:
        yield
    finally:
        _tell(peers, _LEAVING)


def _connect(coordinator: str | None) -> dict[socket.socket, int]:
    """The host at the other end of each connection."""
    name = coordinator.rpartition(":")[0] if coordinator else socket.gethostname()
    own, peers = jax.process_index(), {}
    local = name if name.startswith(("127.", "localhost")) else ""
    with contextlib.ExitStack() as stack:
        offer = None
        if own == 0:
            server = stack.enter_context(socket.create_server((local, 0), backlog=4096))
            offer = [name, server.getsockname()[1], secrets.token_hex(16)]
        name, port, token = gather(offer)[0]
        with contextlib.suppress(OSError):
            if own:
                peer = socket.create_connection((name, port), _PATIENCE)
                peer.sendall(token.encode() + own.to_bytes(4))
                peers[peer] = 0
        callers = sum(gather(len(peers)))
        with contextlib.suppress(OSError):
            while own == 0 and len(peers) < callers:
                server.settimeout(_PATIENCE)
                (peer := server.accept()[0]).settimeout(_PATIENCE)
                if (greeting := peer.recv(len(token) + 4))[:-4] == token.encode():
                    peers[peer] = int.from_bytes(greeting[-4:])
    heard = gather(list(peers.values()))[0]
    return peers if own in (0, *heard) else {}


def _watch(peers: dict[socket.socket, int]) -> None:
    selector = selectors.DefaultSelector()
    for peer in peers:
        selector.register(peer, selectors.EVENT_READ, peer)
    while selector.get_map():
        for key, _ in selector.select():
            news = b""
            with contextlib.suppress(OSError):
                news = key.data.recv(4)
            if news != _LEAVING:
                dead = int.from_bytes(news) if news else peers[key.data]
                _tell(peers, dead.to_bytes(4))
                give_up(f"because another has died: host {dead}.")
            selector.unregister(key.data)


def _tell(peers: dict[socket.socket, int], news: bytes) -> None:
    for peer in peers:
        with contextlib.suppress(OSError):
            peer.sendall(news)
