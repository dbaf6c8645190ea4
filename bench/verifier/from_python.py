"""from_python.py FIXTURES: prints the median CPU time of a cached verification, in microseconds."""

import statistics
import sys
import time
from pathlib import Path

import nsgx

fixtures = Path(sys.argv[1])
verifier = nsgx.Verifier(trust_roots=[(fixtures / "state/trust-root.pem").read_bytes()])
policy = nsgx.Policy((fixtures / "0.1.0/policy.toml").read_bytes())
evidence = (fixtures / "0.1.0/evidence.bin").read_bytes()


def once() -> int:
    start = time.thread_time_ns()
    verifier.verify(evidence, policy)
    return time.thread_time_ns() - start


median = statistics.median(once() for _ in range(1001))
print(f"verifier.evidence.cached.python.microseconds {median / 1000:.0f}")
