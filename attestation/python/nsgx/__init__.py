"""Verifies nsgx evidence and SEV-SNP reports, and connects to enclaves by RA-TLS.

A call that returns has trusted what it was given. Any other outcome raises an `Error`.
"""

from ._connection import Connection, HTTPConnection
from ._nsgx import (
    Error,
    Policy,
    PolicyError,
    RefusedError,
    UnavailableError,
    UnreadableError,
    Verdict,
    Verifier,
    inspect,
)

__all__ = [
    "Connection",
    "Error",
    "HTTPConnection",
    "Policy",
    "PolicyError",
    "RefusedError",
    "UnavailableError",
    "UnreadableError",
    "Verdict",
    "Verifier",
    "inspect",
]
