"""Reads a YAML file into typed records. A fault names its line, and quotes no value."""

import difflib
import os
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from headrace.errors import StartupError

Record = TypeVar("Record")


class Document:
    """Scalars stay text until a field's type says otherwise, so 007 and no are what they seem."""

    def __init__(self, path: str, setting: str) -> None:
        self._name = f"{setting} {path}"
        try:
            # As bytes, so that the library reads the byte-order marks of UTF-8 and UTF-16.
            with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
                self._root = yaml.compose(file, yaml.BaseLoader)
        except OSError as error:
            raise StartupError(f"{self._name} cannot be read: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            problem = re.sub(r" '[^']{3,}'", "", error.problem or "")
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = " Indent with spaces." if r"'\t'" in problem else ""
            raise StartupError(f"{self._name}, line {line}: not YAML: {problem}.{hint}") from None
        except (yaml.YAMLError, RecursionError):
            raise StartupError(f"{self._name} is not text. Save it as UTF-8.") from None
        if self._root is None:
            raise StartupError(f"{self._name} is empty.")

    def read(self, kind: type[Record]) -> Record:
        try:
            fields = self._plain(self._root, inspect.type_info(kind))
            return msgspec.convert(fields, kind, strict=False)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at ")
            path = [int(step) if step.isdigit() else step for step in re.findall(r"\w+", place)]
            names = [step for step in path if isinstance(step, str)]
            subject = f"{names[-1]} is not valid: " if names else ""
            raise self.fault(path, subject + problem[0].lower() + problem[1:]) from None

    def text_of(self, name: str) -> str | None:
        """A top-level scalar, such as a version that says how to read the rest."""
        node = _child(self._root, name)
        return node.value if isinstance(node, yaml.ScalarNode) else None

    def fault(self, path: Sequence[str | int], problem: str) -> StartupError:
        node = self._root
        for step in path:
            node = _child(node, step) or node
        return self._fault_at(node, problem)

    def _fault_at(self, node: Any, problem: str) -> StartupError:
        return StartupError(f"{self._name}, line {node.start_mark.line + 1}: {problem}.")

    def _plain(self, node: Any, kind: inspect.Type) -> Any:
        """A collection where none belongs is left empty, for `convert` to refuse."""
        listed = isinstance(kind, inspect.CollectionType)
        if isinstance(node, yaml.ScalarNode):
            return [node.value] if listed and node.value else node.value
        if isinstance(node, yaml.SequenceNode):
            if not isinstance(kind, inspect.CollectionType):
                return []
            return [self._plain(item, kind.item_type) for item in node.value]
        if not isinstance(kind, inspect.StructType):
            return {}
        known, fields = {field.name: field.type for field in kind.fields}, {}
        for key, value in node.value:
            if (name := str(key.value)) not in known:
                if near := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7):
                    raise self._fault_at(key, f"{name} is unknown. Write {near[0]}")
                raise self._fault_at(key, f"this field is unknown. Known: {', '.join(known)}")
            if name in fields:
                raise self._fault_at(key, f"{name} is given twice")
            fields[name] = self._plain(value, known[name])
        return fields


def _child(node: Any, step: str | int) -> Any:
    if isinstance(node, yaml.MappingNode):
        return next((value for key, value in node.value if key.value == step), None)
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
        return node.value[step]
    return None
