from collections.abc import Sequence
from datetime import datetime
from os import PathLike
from typing import Any, TypeAlias, final

_File: TypeAlias = bytes | bytearray | str

class Error(Exception):
    verdict: dict[str, Any]

class RefusedError(Error): ...
class UnreadableError(Error): ...
class UnavailableError(Error): ...
class PolicyError(Error): ...

@final
class Policy:
    def __new__(cls, file: _File) -> Policy: ...

@final
class Verdict:
    @property
    def mrenclave(self) -> bytes | None: ...
    @property
    def mrsigner(self) -> bytes | None: ...
    @property
    def report_data(self) -> bytes | None: ...
    def to_dict(self) -> dict[str, Any]: ...

@final
class Verifier:
    def __new__(
        cls,
        *,
        certs: Sequence[_File] = ...,
        crls: Sequence[_File] = ...,
        trust_roots: Sequence[_File] = ...,
        advisories: Sequence[_File] = ...,
        at: datetime | None = None,
        fetch: bool = False,
        kds_url: str | None = None,
        cache: str | PathLike[str] | None = None,
    ) -> Verifier: ...
    def verify(
        self, evidence: _File, policy: Policy, report_data: bytes | None = None
    ) -> Verdict: ...
    def verify_snp(
        self, report: _File, policy: Policy, report_data: bytes | None = None
    ) -> Verdict: ...

@final
class Stream:
    def read(self, size: int) -> bytes: ...
    def write(self, data: bytes) -> None: ...

def connect(
    peer: str, verifier: Verifier, policy: Policy, timeout: float
) -> tuple[Stream, Verdict]: ...
def inspect(file: _File) -> dict[str, Any]: ...
