"""Keeps prompts and keys out of tracebacks: an exception's message may quote either."""

import logging
from typing import Any


class Withheld(Exception):
    """Stands for an exception in the log, with its type and its frames."""


def withhold_messages() -> None:
    """For every logger of this process, the libraries' too."""
    make = logging.getLogRecordFactory()

    def discreet(*args: Any, **options: Any) -> logging.LogRecord:
        record = make(*args, **options)
        if record.exc_info and (error := record.exc_info[1]):
            # asyncio puts the exception in its own words too.
            record.msg = str(record.msg).replace(repr(error), type(error).__name__)
            record.exc_info = Withheld, _stand_in(error, set()), record.exc_info[2]
        return record

    logging.setLogRecordFactory(discreet)


def _stand_in(error: BaseException, seen: set[int]) -> Withheld:
    seen.add(id(error))
    blank = Withheld(type(error).__qualname__).with_traceback(error.__traceback__)
    behind = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if isinstance(error, BaseExceptionGroup):
        behind = error.exceptions[0]
    if behind is not None and id(behind) not in seen:
        blank.__cause__ = _stand_in(behind, seen)
    return blank
