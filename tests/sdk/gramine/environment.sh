#!/bin/bash
# Source this to use the Gramine whose prefix is $GRAMINE, with the system's Python.
PATH=$GRAMINE/bin:/usr/bin:/bin
PYTHONPATH=$(printf %s: "$GRAMINE"/lib/python3*/*-packages)$(dirname "${BASH_SOURCE[0]}")
export PATH PYTHONPATH
