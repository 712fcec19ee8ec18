"""Lets a rank ask another a question whatever that one's main thread is doing. No collective is involved.

Each rank listens at the address of its gloo links. A connection must prove that it has the listener's random key,
which only the job's ranks know. Questions and answers are lines of JSON, and tensors follow as bytes.
"""

import collections
import contextlib
import json
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

from ..errors import DeepSpeedExtError
from .hosts import Hosts
from .world import when_world_ends

_KEY_BYTES = 32
_GREETING_TIMEOUT = 60.0  # seconds


class Answer(NamedTuple):
    value: Any = None
    buffers: Iterable[Any] = ()


class Reply:
    """The answer to one question, which may be still on its way."""

    def __init__(self, stream: Any, idle: list[Any], question: bytes) -> None:
        self._stream, self._idle, self._question = stream, idle, question
        self.ask_again()

    def ask_again(self) -> None:
        self._stream.write(self._question)
        self._stream.flush()

    def value(self) -> Any:
        if not (line := self._stream.readline()):
            raise ConnectionResetError
        if "error" in (answer := json.loads(line)):
            self.close()
            raise DeepSpeedExtError(answer["error"])
        return answer["value"]

    def read_into(self, buffer: Any) -> None:
        if self._stream.readinto(buffer) != buffer.nbytes:
            raise ConnectionResetError

    def close(self) -> None:
        """Once all is read. The connection then serves another question."""
        self._idle.append(self._stream)


class Server:
    """Owns this rank's listener and connections. Asking a rank that has gone raises an `OSError`."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self.handlers: dict[str, Callable[..., Answer]] = {}  # they run on threads of their own
        self._key = secrets.token_bytes(_KEY_BYTES)
        self._peers: list[Any] = []
        self._idle: dict[int, list[Any]] = collections.defaultdict(list)
        self._sockets: set[socket.socket] = set()

    @property
    def is_running(self) -> bool:
        return bool(self._peers)

    def start(self) -> None:
        """All ranks must come to it."""
        address = self._hosts.address
        listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0], backlog=4096)
        self._sockets.add(listener)
        when_world_ends(self._close)
        threading.Thread(target=self._accept, args=[listener], name="deepspeed_ext server", daemon=True).start()
        own = json.dumps([address, listener.getsockname()[1], self._key.hex()])
        self._peers = list(map(json.loads, self._hosts.all_gather(own.encode())))

    def ask(self, member: int, question: str, *args: Any) -> Any:
        value = (reply := self.send(member, question, *args)).value()
        reply.close()
        return value

    def send(self, member: int, question: str, *args: Any) -> Reply:
        try:
            stream = self._idle[member].pop()
        except IndexError:
            stream = self._connect(member)
        return Reply(stream, self._idle[member], json.dumps([question, *args]).encode() + b"\n")

    def _connect(self, member: int) -> Any:
        (address, port, key), timeout = self._peers[member], self._hosts.timeout.total_seconds()
        with socket.create_connection((address, port), timeout) as connection:  # the stream keeps it open
            _greet(connection, answer_challenge, bytes.fromhex(key), timeout)
            connection.settimeout(timeout)
            return connection.makefile("rwb")

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener:
            while True:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve, args=[connection], name="deepspeed_ext peer", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        self._sockets.add(connection)
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as lines:
            _greet(connection, deliver_challenge, self._key, _GREETING_TIMEOUT)
            for line in lines:
                self._answer(connection, *json.loads(line))
        self._sockets.discard(connection)

    def _answer(self, connection: socket.socket, question: str, *args: Any) -> None:
        try:
            value, buffers = self.handlers[question](*args)
            header = {"value": value}
        except DeepSpeedExtError as error:
            header, buffers = {"error": str(error)}, ()
        connection.sendall(json.dumps(header).encode() + b"\n")
        for buffer in buffers:
            connection.sendall(buffer)

    def _close(self) -> None:
        self._peers.clear()
        self._idle.clear()
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # which ends the thread that waits on it


def _greet(connection: socket.socket, challenge: Callable[[Any, bytes], None], key: bytes, timeout: float) -> None:
    """`Listener` would do this on the accepting thread, where a silent caller could hold up all others."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(timeout) + 1, 0))
    try:
        with Connection(os.dup(connection.fileno())) as link:
            challenge(link, key)
    except (AuthenticationError, EOFError) as error:
        raise ConnectionRefusedError from error
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
