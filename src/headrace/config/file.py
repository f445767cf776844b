"""The YAML file of settings.

A value is read by its setting's type, as its flag would be, and not by what YAML takes it for. So
`revision: 010` and `served-model-name: no` are text, and `max-model-len: 1e3` is a number.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from headrace.config.checking import plain, refuse_unknown
from headrace.config.values import NUMBER, read_integer, read_number
from headrace.config.vllm import excuse, put_dotted
from headrace.errors import StartupError

CORE_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|timestamp|value)")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("null", "Null", "NULL", "~")
MODELS = "models"


def read_file(
    path: str, kinds: Mapping[str, Any], model_kinds: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Checked values by the names in `kinds`. With `model_kinds`, "models" may hold a list."""
    try:
        with Path(path).expanduser().open("rb") as file:  # the parser knows byte order marks
            root = yaml.compose(file, yaml.SafeLoader)
        return _Reader(path).settings(root, kinds, model_kinds) if root else {}
    except OSError as error:
        raise StartupError(f"Could not read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise StartupError(_explain(path, error)) from None
    except yaml.YAMLError:
        raise StartupError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    except RecursionError:
        raise StartupError(f"{path} is nested too deeply, or a value holds itself.") from None


def _explain(path: str, error: yaml.MarkedYAMLError) -> str:
    """The parser's own message would quote the line, which may hold a key."""
    assert error.problem_mark
    problem = " ".join(filter(None, [error.context, error.problem]))
    if error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" (see line {error.context_mark.line + 1} too)"
    hint = " Indent with spaces." if r"'\t'" in problem else ""
    hint += " Put a path with backslashes in single quotes." if "escape" in problem else ""
    return f"{path}, line {error.problem_mark.line + 1}: This is not YAML: {problem}.{hint}"


class _Located(StartupError):
    """Its message has a line already."""


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path

    def settings(
        self, node: Node, kinds: Mapping[str, Any], model_kinds: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in self._pairs(node, flags=True):
            name, _, entry = key.value.partition(".")
            name = name.replace("-", "_")
            with self._at(key):
                if name == MODELS and model_kinds:
                    values[name] = self._models(value, model_kinds, kinds)
                    continue
                positive = name.removeprefix("no_")
                if name not in kinds and _is(kinds.get(positive), inspect.BoolType):
                    name, read = positive, not self._value(key, value, bool)
                elif name not in kinds:
                    if not excuse(name, self._loose(value), kinds, "-"):
                        known = [*kinds, *[MODELS] * bool(model_kinds)]
                        spelled = [each.replace("_", "-") for each in known]
                        refuse_unknown([name.replace("_", "-")], spelled, "key", listing=False)
                    continue
                elif entry and _is(kinds[name], inspect.DictType):
                    put_dotted(values.setdefault(name, {}), entry, self._json(value))
                    continue
                elif entry:
                    raise StartupError(f"{key.value} names an entry of a setting that has none.")
                else:
                    read = self._value(key, value, kinds[name])
                if name in values:
                    raise StartupError(f"{key.value} sets what another key has set. Keep one.")
                values[name] = read
        return values

    def _models(
        self, node: Node, kinds: Mapping[str, Any], outer: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        if not (isinstance(node, SequenceNode) and node.value):
            raise StartupError("models must be a list, whose entries begin like `- model: NAME`.")
        entries = []
        for each in node.value:
            for key, _ in self._pairs(each, flags=True):
                if (name := key.value.replace("-", "_")) in outer and name not in kinds:
                    raise self._fault(key, f"{key.value} is the server's. Put it outside models.")
            entries.append(self.settings(each, kinds))
            if not entries[-1].get("model"):
                raise self._fault(each, "This entry of models has no model.")
        return entries

    def _pairs(self, node: Node, flags: bool = False) -> list[tuple[ScalarNode, Node]]:
        """With what `<<` merges in. Flags are the same with hyphens as with underscores."""
        if not isinstance(node, MappingNode):
            raise self._fault(node, "Expected lines like `key: value`, with that space.")

        def name(key: ScalarNode) -> str:
            return str(key.value.replace("_", "-") if flags else key.value)

        own: dict[str, tuple[ScalarNode, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._fault(key, "A key must be a name.")
            if name(key) in own:
                first = own[name(key)][0].start_mark.line + 1
                raise self._fault(key, f"{key.value} is on line {first} too. Keep one.")
            own[name(key)] = key, value
        if "<<" in own:
            _, merged = own.pop("<<")
            for source in merged.value if isinstance(merged, SequenceNode) else [merged]:
                for key, value in self._pairs(source, flags):
                    own.setdefault(name(key), (key, value))
        return list(own.values())

    def _value(self, key: ScalarNode, node: Node, kind: Any) -> Any:
        try:
            value = self._typed(node, inspect.type_info(kind), key.value.replace("-", "_"))
            plain(key.value, value)
            return msgspec.convert(value, kind)
        except (ValueError, msgspec.ValidationError) as error:
            problem = getattr(error, "problem", str(error).partition(" - at ")[0])
            problem = problem[0].lower() + problem[1:]
            raise StartupError(f"{key.value} is not valid: {problem}.") from None

    def _typed(self, node: Node, kind: inspect.Type, name: str = "") -> Any:
        self._check(node)
        if isinstance(node, ScalarNode) and not node.style and node.value in NULLS:
            return None
        kind = _without_none(kind)
        if isinstance(kind, inspect.VarTupleType | inspect.ListType):
            items = node.value if isinstance(node, SequenceNode) else [node]
            return [self._typed(each, kind.item_type, name) for each in items]
        if isinstance(kind, inspect.DictType):
            return json.loads(node.value) if isinstance(node, ScalarNode) else self._json(node)
        if isinstance(node, MappingNode) and name == "lora_modules":
            return json.dumps(self._json(node))
        if isinstance(node, SequenceNode) and len(node.value) == 1:  # vLLM's api-key is a list
            return self._typed(node.value[0], kind, name)
        if not isinstance(node, ScalarNode):
            raise ValueError("it takes one value. Put text with [ or { in quotes")
        return _scalar(node.value, kind, name)

    def _json(self, node: Node) -> Any:
        """Inside an object nothing declares a type, so a word that has two readings is refused."""
        self._check(node)
        if isinstance(node, MappingNode):
            return {key.value: self._json(value) for key, value in self._pairs(node)}
        if isinstance(node, SequenceNode):
            return [self._json(each) for each in node.value]
        assert isinstance(node, ScalarNode)
        text = node.value
        if node.style:
            return text
        if text in NULLS or text.lower() in ("true", "false"):
            return TRUTHS.get(text.lower())
        if re.fullmatch(NUMBER, text):
            with suppress(ValueError):
                return (int if text.lstrip("+-").isdigit() else float)(read_number(text))
        elif not node.tag.endswith(("bool", "int", "float")):
            return text
        raise self._fault(
            node, f"{text} has two readings. Put text in quotes, and write the rest as in JSON."
        )

    def _loose(self, node: Node) -> Any:
        """The value of a key that is not ours, for which no type is known."""
        return TRUTHS.get(node.value.lower(), node.value) if isinstance(node, ScalarNode) else node

    def _check(self, node: Node) -> None:
        if not CORE_TAGS.fullmatch(node.tag):
            raise self._fault(node, "Tags are not read. Put text that begins with ! in quotes.")
        if isinstance(node, ScalarNode) and not (node.value or node.style):
            # As when a template's variable is unset. To go on with no api-key would do harm.
            raise self._fault(node, "A value is missing. Give one, or remove the key.")
        if (
            isinstance(node, ScalarNode)
            and not node.style
            and node.value.startswith(("\u201c", "\u2018"))
        ):
            raise self._fault(node, "These quotes are curly. Use straight ones.")

    def _fault(self, node: Node, message: str) -> StartupError:
        return _Located(f"{self._path}, line {node.start_mark.line + 1}: {message}")

    @contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        try:
            yield
        except _Located:
            raise
        except StartupError as error:
            raise self._fault(node, str(error)) from None


def _scalar(text: str, kind: inspect.Type, name: str) -> Any:
    if isinstance(kind, inspect.LiteralType):
        choices = {str(each): each for each in kind.values}
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, got {text!r}")
        return choices[text]
    if isinstance(kind, inspect.BoolType):
        if text.lower() not in TRUTHS:
            raise ValueError(f"expected true or false, got {text!r}")
        return TRUTHS[text.lower()]
    if isinstance(kind, inspect.IntType):
        return None if name == "max_model_len" and text in ("auto", "-1") else read_integer(text)
    if isinstance(kind, inspect.FloatType):
        return float("inf") if text in ("inf", ".inf") else float(read_number(text))
    return text


def _without_none(kind: inspect.Type) -> inspect.Type:
    if isinstance(kind, inspect.UnionType):
        return next(each for each in kind.types if not isinstance(each, inspect.NoneType))
    return kind


def _is(kind: Any, sort: type[inspect.Type]) -> bool:
    return kind is not None and isinstance(_without_none(inspect.type_info(kind)), sort)
