"""Log set-up, shared by the front end and the engine process."""

import io
import json
import logging
import re
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, TextIO

request_id = ContextVar[str | None]("request_id", default=None)
"""Of the request that the running task serves. Every line that it logs carries this."""

STRAY_LEVELS = [
    (logging.ERROR, re.compile(r"^\W*(error|traceback)\b", re.IGNORECASE)),
    (logging.WARNING, re.compile(r"warning\b", re.IGNORECASE)),
]


def configure_logging(level: str, form: str = "text") -> None:
    """Send Headrace's log to stderr, unless the program has already given it a handler."""
    logger = logging.getLogger("headrace")
    logger.setLevel(level.upper())
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logger.addHandler(handler)
    logger.propagate = False
    if form == "json":
        _adopt_the_rest(handler)


def _facts(record: logging.LogRecord) -> dict[str, Any]:
    """A call adds its own with `extra={"facts": {...}}`."""
    facts = {"request_id": request_id.get(), **getattr(record, "facts", {})}
    return {name: value for name, value in facts.items() if value is not None}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = (f"{name}={json.dumps(value)}" for name, value in _facts(record).items())
        return " ".join([super().formatMessage(record), *facts])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_facts(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _adopt_the_rest(handler: logging.Handler) -> None:
    """Other libraries' logs, warnings and prints become JSON too, so that every line parses."""
    for other in list(logging.root.manager.loggerDict.values()):
        for own in getattr(other, "handlers", ()):
            if getattr(own, "stream", None) is sys.stderr:
                own.setFormatter(handler.formatter)
    logging.root.addHandler(handler)
    sys.stderr = _Strays(sys.stderr, handler)


class _Strays(io.TextIOBase):
    """Stands in for stderr, and logs what is written to it."""

    def __init__(self, stderr: TextIO, handler: logging.Handler) -> None:
        self._stderr, self._handler = stderr, handler
        self._unfinished = threading.local()

    def fileno(self) -> int:
        return self._stderr.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if getattr(self._unfinished, "logging", False):  # the handler's own complaint
            return len(text)
        # A progress bar draws over itself, and only its last state is kept.
        line = (getattr(self._unfinished, "text", "") + text).rpartition("\r")[2]
        self._unfinished.text = "" if line.endswith("\n") else line
        if line.endswith("\n") and (line := line.rstrip()):
            level = next((level for level, sign in STRAY_LEVELS if sign.search(line)), logging.INFO)
            self._unfinished.logging = True
            try:
                self._handler.handle(logging.LogRecord("stderr", level, "", 0, line, None, None))
            finally:
                self._unfinished.logging = False
        return len(text)
