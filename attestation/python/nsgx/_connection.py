"""RA-TLS connections."""

from __future__ import annotations

import http.client
import io
from functools import partial
from typing import TYPE_CHECKING, Literal

from ._nsgx import Policy, Stream, Verdict, Verifier, connect

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Connection:
    """A TLS 1.3 connection to an enclave that meets a policy, for one thread at a time.

    `timeout` is in seconds, and holds for the handshake and then for each read and write.
    """

    verdict: Verdict

    def __init__(
        self, host: str, port: int, verifier: Verifier, policy: Policy, timeout: float = 30
    ) -> None:
        peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._stream: Stream | None
        self._stream, self.verdict = connect(peer, verifier, policy, timeout)

    def _open(self) -> Stream:
        if self._stream is None:
            raise ValueError("the connection is closed")
        return self._stream

    def sendall(self, data: bytes | bytearray | memoryview) -> None:
        self._open().write(bytes(data))

    def recv(self, size: int) -> bytes:
        """Up to `size` bytes, or none once the enclave has closed TLS.

        A connection that only breaks off raises `OSError`, since the host may have cut it.
        """
        return self._open().read(size)

    def makefile(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        """A file to read from. As with a socket, it keeps the connection open."""
        if mode != "rb":
            raise ValueError(f"found the mode {mode!r}, wanted 'rb'")
        return io.BufferedReader(_Reader(self._open()))

    def close(self) -> None:
        self._stream = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class HTTPConnection(http.client.HTTPConnection):
    """HTTP to an enclave that meets a policy. It checks the evidence of each connection."""

    def __init__(
        self, host: str, port: int, verifier: Verifier, policy: Policy, timeout: float = 30
    ) -> None:
        super().__init__(host, port)
        self._connect = partial(Connection, host, port, verifier, policy, timeout)

    def connect(self) -> None:
        self.sock = self._connect()


class _Reader(io.RawIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._stream.read(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed:
            del self._stream
        super().close()
