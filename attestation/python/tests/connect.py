"""connect.py PORT: posts to an enclave, and prints its MRENCLAVE and its answer."""

import sys
from pathlib import Path

import nsgx

verifier = nsgx.Verifier(trust_roots=[Path("root").read_bytes()])
policy = nsgx.Policy(Path("policy").read_text())
client = nsgx.HTTPConnection("127.0.0.1", int(sys.argv[1]), verifier, policy, timeout=300)
try:
    client.request("POST", "/", b"s" * 100_000 + b"end")
except nsgx.RefusedError as error:
    sys.exit(f"refused: {error}")
print(client.sock.verdict.mrenclave.hex())
print(client.getresponse().read().decode())
