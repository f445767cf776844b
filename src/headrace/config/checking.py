"""Checks values against the types and bounds that a record declares."""

import dataclasses
import difflib
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from headrace.config.vllm import excuse
from headrace.errors import StartupError

Record = TypeVar("Record")


class Invalid(ValueError):
    """`problem` is what is wrong with the value of `field`."""

    def __init__(self, field: str, problem: str) -> None:
        self.field, self.problem = field, problem[0].lower() + problem[1:]
        super().__init__(f"{field} is not valid: {self.problem}.")


def explain(error: msgspec.ValidationError) -> tuple[str | None, str]:
    """Split a msgspec error into the top-level field at fault and what was wrong with it."""
    problem, _, path = str(error).partition(" - at ")
    field = re.search(r"\$\.(\w+)", path)
    return field and field[1], problem[0].lower() + problem[1:]


def plain(name: str, value: Any, kind: Any = Any) -> Any:
    """`value` in Python's own types, as it would reach the engine process, if it is a `kind`."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=_unwrap), type=kind)
    except OverflowError:
        raise Invalid(name, "a number is beyond 64 bits") from None
    except UnicodeError:
        raise Invalid(name, "half of a surrogate pair is not text") from None
    except (TypeError, RecursionError, msgspec.ValidationError) as error:
        raise Invalid(name, str(error).partition(" - at ")[0]) from None


def _unwrap(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):  # a subclass
        return "".join(value)
    if type(value).__module__ == "torch":  # a dtype or a device
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot stand here")


def build_record(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Raises `Invalid` for a value that is not of its field's type or within its bounds."""
    try:
        return msgspec.convert({name: plain(name, value) for name, value in values.items()}, kind)
    except msgspec.ValidationError as error:
        field, problem = explain(error)
        raise Invalid(field or "A setting", problem) from None


def refuse_unknown(
    names: Iterable[str], known: Collection[str], what: str, listing: bool = True
) -> None:
    """With no name that is near, it lists them all or, without `listing`, gives the nearest."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.75 * listing)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Known: {', '.join(known)}."
            raise StartupError(f"There is no {what} named {name}. {hint}")


def build_settings(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Build a settings dataclass, refusing an unknown or ill-typed setting by name."""
    known = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {name: value for name, value in values.items() if not excuse(name, value, known)}
    refuse_unknown(values, known, "setting")
    # vLLM's way to say that an object has no entries.
    values |= {n: {} for n, v in values.items() if v is None and known[n].default_factory is dict}
    try:
        return build_record(kind, values)
    except Invalid as error:
        shown = f"={reprlib.repr(values[error.field])}" if error.field in values else ""
        raise StartupError(f"{error.field}{shown} is not valid: {error.problem}.") from None
