"""The process in which a command touches the device. Its arguments: the command, then settings.

A driver or a kernel that crashes then leaves the command alive to say so.
"""

import sys

import msgspec

from headrace.config.engine import EngineConfig
from headrace.diagnostics.device import describe_device
from headrace.diagnostics.selftest import selftest
from headrace.errors import HeadraceError
from headrace.log import configure_logging


def main(command: str, settings: str) -> int:
    config = msgspec.json.decode(settings, type=EngineConfig)
    configure_logging(config.log_level, config.log_format)
    try:
        if command == "selftest":
            return 0 if selftest(config) else 1
        for name, value in describe_device(config):
            print(f"{name}: {value}", flush=True)
        return 0
    except HeadraceError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
