"""Runs `headrace.diagnostics` in a process of its own, which prints to this one's streams."""

import signal
import sys

import msgspec

from headrace.config.engine import EngineConfig
from headrace.engine.child import run_module
from headrace.errors import HeadraceError


def probe(command: str, config: EngineConfig) -> int:
    """Returns the exit status."""
    sys.stdout.flush()
    status = run_module("headrace.diagnostics", command, msgspec.json.encode(config).decode())
    if status < 0:
        print()
        raise HeadraceError(
            f"The process that ran on the device died: {signal.strsignal(-status)}."
        )
    return status
