"""run.py CASE...: prints the installed package's results for these folders."""

import json
import pickle
import sys
from datetime import datetime, timezone
from pathlib import Path

import nsgx

for folder in map(Path, sys.argv[1:]):
    files = {path.name: [path.read_bytes()] for path in folder.iterdir()}
    verifier = nsgx.Verifier(
        trust_roots=files.get("root", []),
        certs=files.get("certs", []),
        crls=files.get("crl", []),
        advisories=files.get("advisories", []),
        at=datetime.fromtimestamp(int(files["time"][0]), timezone.utc),
    )
    verify = verifier.verify if "evidence" in files else verifier.verify_snp
    [file] = files.get("evidence") or files["report"]
    try:
        verdict = verify(file, nsgx.Policy(files["policy"][0]), *files.get("nonce", []))
        assert len(verdict.report_data) == 64
        verdict = verdict.to_dict()
    except nsgx.Error as error:
        # As it would come back from a pool of processes.
        verdict = pickle.loads(pickle.dumps(error)).verdict
    try:
        document = nsgx.inspect(file)
    except nsgx.UnreadableError:
        document = None
    print(json.dumps([verdict, document]))
