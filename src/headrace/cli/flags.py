"""Turns settings dataclasses into flat flags, and flags and a YAML file into checked settings."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from headrace.config.checking import build_settings
from headrace.config.values import read_integer
from headrace.config.vllm import BY_NAME, SHORT_FLAGS, excuse, put_dotted, takes_value
from headrace.errors import StartupError

Flags = TypeVar("Flags")
Settings = TypeVar("Settings")

CONFIG_HELP = "--config FILE.yaml reads any of these flags from a file. Flags win over it."

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _json_object(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type != dict[str, Any]:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


@_registry.primitive_rule
def _whole_number(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: _integer(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _integer(word: str) -> int:
    with suppress(ValueError):
        return int(word)  # unlike YAML's, a flag's 010 has one reading
    return read_integer(word)


class Parsed(NamedTuple, Generic[Flags]):
    flags: Flags
    models: list[dict[str, Any]]
    """The file's list of models, each without the settings that a flag overrides."""


def parse(command: str, kind: type[Flags], arguments: Sequence[str]) -> Flags:
    """`kind` has a field for each group of settings, and its docstring opens the help."""
    return parse_with_models(command, kind, arguments).flags


def parse_with_models(
    command: str,
    kind: type[Flags],
    arguments: Sequence[str],
    model_kinds: Mapping[str, Any] | None = None,
) -> Parsed[Flags]:
    """`model_kinds` has the type of each key that an entry of the file's `models` may have."""
    kinds = dict(kinds_of(kind))
    line, values = _Line(arguments, kinds), {}
    if line.file is not None and not {"-h", "--help"} & {*line.words}:
        from headrace.config.file import read_file

        values = read_file(line.file, kinds, model_kinds)
    models = values.pop("models", [])
    if models:
        values.setdefault("model", "")
    values |= line.values
    flags = tyro.cli(
        kind,
        prog=f"headrace {command}",
        description=f"{inspect.getdoc(kind)}\n\n{CONFIG_HELP}",
        args=line.words,
        default=_filled(kind, values) if values else tyro.MISSING_NONPROP,
        registry=_registry,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
    )
    for name, path, value in line.entries:
        for holder in [*(vars(group) for group in _groups(flags)), *models]:
            if isinstance(holder.get(name), dict):
                put_dotted(holder[name], path, value)
    kept = [{name: each[name] for name in each if name not in line.named} for each in models]
    return Parsed(flags, kept)


def checked(kind: type[Settings], parsed: Settings) -> Settings:
    """tyro has checked the types of the values, but not their bounds."""
    return build_settings(kind, vars(parsed))


def kinds_of(group: Any) -> Iterator[tuple[str, Any]]:
    """The name and type of each setting in a dataclass, and in those that it holds."""
    for field in dataclasses.fields(group):
        if dataclasses.is_dataclass(field.type):
            yield from kinds_of(field.type)
        elif field.name == "model":
            yield field.name, str
        elif not _is_positional(field.type):
            yield field.name, field.type


def _is_positional(kind: Any) -> bool:
    return get_args(tyro.conf.Positional[str])[1] in get_args(kind)


def _groups(flags: Any) -> list[Any]:
    return [flags, *filter(dataclasses.is_dataclass, vars(flags).values())]


def _filled(group: Any, values: Mapping[str, Any]) -> Any:
    """The defaults that the flags then change."""
    given = {}
    for field in dataclasses.fields(group):
        if dataclasses.is_dataclass(field.type):
            given[field.name] = _filled(field.type, values)
        elif field.name in values:
            given[field.name] = values[field.name]
        elif field.default is field.default_factory is dataclasses.MISSING:
            given[field.name] = tyro.MISSING
    return group(**given)


class _Line:
    """A command line, with what tyro does not know taken out: --config, and vLLM's spellings."""

    def __init__(self, arguments: Sequence[str], kinds: Mapping[str, Any]) -> None:
        self.file: str | None = None
        self.words: list[str] = []
        self.values: dict[str, Any] = {}
        self.entries: list[tuple[str, str, Any]] = []  # of JSON objects: --name.path value
        self.named: set[str] = set()
        self._kinds, self._rest = kinds, list(arguments)
        while self._rest and self._rest[0] != "--":
            self._read(self._rest.pop(0))
        self.words += self._rest

    def _read(self, word: str) -> None:
        spelled, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        flag, _, path = spelled.partition(".")
        flag = SHORT_FLAGS.get(flag, flag)
        if not flag.startswith("--"):
            self.words.append(word)
            return
        name = flag[2:].replace("-", "_")
        positive = name.removeprefix("no_")

        def value() -> str:
            if not equals and (not self._rest or self._rest[0].startswith("--")):
                raise StartupError(f"{spelled} needs a value.")
            return attached if equals else self._rest.pop(0)

        if name == "config":
            if self.file is not None:
                raise StartupError("--config is given twice. Put the settings in one file.")
            self.file = value()
        elif name == "model" and name in self._kinds:
            self.values[name] = value()
        elif path and self._kinds.get(name) == dict[str, Any]:
            self.entries.append((name, path, _json_or_text(value())))
        elif positive in BY_NAME and positive not in self._kinds:
            given = value() if equals or path or takes_value(name, self._rest) else True
            excuse(name, given, self._kinds, "-")
        else:
            self.named.add(positive)
            following = attached if equals else "".join(self._rest[:1])
            if name == "max_model_len" and name in self._kinds and following in ("auto", "-1"):
                value()
                self.values[name] = None
            elif name == "api_key" and self._lists_keys(bool(equals)):
                raise StartupError("--api-key takes one key. List several in a --keys-file.")
            else:
                self.words.append(word if path else flag + equals + attached)

    def _lists_keys(self, attached: bool) -> bool:
        """As vLLM's flag may. tyro's message would show the others. One word may be MODEL."""
        if "keys_file" not in self._kinds:
            return False
        words = len([*takewhile(lambda word: not word.startswith("-"), self._rest)]) + attached
        has_model = "model" in self.values or not "".join(self.words[:1] or "-").startswith("-")
        return words > (1 if has_model else 2)


def _json_or_text(word: str) -> Any:
    with suppress(ValueError):
        return json.loads(word)
    return word
