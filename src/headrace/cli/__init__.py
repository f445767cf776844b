"""The command line. Only the chosen command is imported, so that `--help` answers at once."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from headrace import __version__
from headrace.errors import HeadraceError

COMMANDS = {
    "serve": "serve a model over OpenAI's and Anthropic's APIs, and gRPC",
    "chat": "chat in the terminal, with a server or with a model",
    "run-batch": "answer a file of requests in OpenAI's batch format",
    "bench": "measure throughput and latency, of a server or of a model",
    "build-kernels": "compile a model's kernels into the cache, ahead of its first start",
    "verify": "compare a model, as it runs on this device, with transformers",
    "selftest": "check every op and a tiny model on this device against the references",
    "env": "print what a bug report needs",
}
ALIASES = {"download-kernels": "build-kernels"}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="headrace",
        description="A small, fast LLM inference and serving engine.",
        epilog="`headrace COMMAND --help` lists the flags of a command.",
    )
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        aliases = [alias for alias in ALIASES if ALIASES[alias] == name]
        commands.add_parser(name, help=summary, aliases=aliases)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    command = ALIASES.get(command, command)

    try:
        import_module("headrace.cli." + command.replace("-", "_")).run(arguments[1:])
        sys.stdout.flush()
    except HeadraceError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, and Python's last flush would complain of it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
