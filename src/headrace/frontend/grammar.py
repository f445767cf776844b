"""Turns `StructuredOutputsParams` into a grammar for a backend, or refuses it."""

import json
import math
import re
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec

from msgspec import Struct
from msgspec.structs import asdict

from headrace.config.checking import refuse_unknown
from headrace.config.engine import EngineConfig
from headrace.engine.channel import Channel
from headrace.engine.child import Child
from headrace.engine.client import CLOSED
from headrace.errors import EngineError, RequestError, StartupError
from headrace.frontend.params import StructuredOutputsParams
from headrace.protocol.request import Constraint

PARAM, SETTING = "structured_outputs", "structured_outputs_config"
NO_TEXT = "no text matches it"
GBNF = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)

MOST_CHARACTERS = 2**22
MOST_SECONDS = 20
NO_VERDICT = f"it is nested too deeply, or takes over {MOST_SECONDS} s to compile"
MOST_TRIALS = {"guidance": 16, "xgrammar": 4}  # processes, which for xgrammar each hold torch
IDLE_TRIALS = 4
KEPT_VERDICTS = 64
RETRY_SECONDS = 60  # after a trial that gave no verdict, for which a busy machine may be to blame


class Alphabet(Struct, tag=True):
    """A trial process's first message."""

    special_tokens: list[str]
    vocab_size: int


class Form(Struct, tag=True, frozen=True):
    kind: str  # a field of `StructuredOutputsParams`
    text: str
    backend: str = "guidance"


class Verdict(Struct):
    grammar: str = ""
    fault: str = ""


@dataclass
class _Case:
    """Requests with the same form wait for one trial."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    verdict: Verdict = field(default_factory=Verdict)
    expires: float = -math.inf


def chosen_backend(config: EngineConfig) -> str:
    settings = config.structured_outputs_config
    refuse_unknown(settings, ["backend"], f"entry of {SETTING}")
    backend = settings.get("backend", "auto")
    if backend not in ("auto", "guidance", "xgrammar"):
        raise StartupError(f"{SETTING}.backend is {backend!r}. Use auto, guidance or xgrammar.")
    if backend == "xgrammar" and not find_spec("xgrammar"):
        raise StartupError(
            f"{SETTING}.backend is xgrammar, which needs the xgrammar extra. "
            "In Headrace's folder, run: pip install '.[xgrammar]'"
        )
    return "guidance" if backend == "auto" else backend


class GrammarChecker:
    """Has each new grammar compiled by a trial process. Any number of threads may use it."""

    def __init__(self, alphabet: Alphabet, backend: str) -> None:
        self._alphabet, self._backend = alphabet, backend
        self._case = lru_cache(KEPT_VERDICTS)(lambda form: _Case())
        self._room = threading.Semaphore(MOST_TRIALS[backend])
        self._idle = deque[tuple[Child, Channel[Verdict, Alphabet | Form]]](maxlen=IDLE_TRIALS)
        self._busy, self._closed = set[Child](), False

    def check(self, params: StructuredOutputsParams, after: str) -> Constraint:
        form = _form(params, self._backend)
        case = self._case(form)
        with case.lock:
            if time.monotonic() >= case.expires:
                with self._room:
                    found = self._try(form)
                case.verdict = found or Verdict(fault=NO_VERDICT)
                case.expires = math.inf if found else time.monotonic() + RETRY_SECONDS
            verdict = case.verdict
        if verdict.fault:
            raise _refusal(verdict.fault)
        return Constraint(verdict.grammar, after, form.backend)

    def close(self) -> None:
        """Trials under way end too, or the program's exit would wait for their threads."""
        self._closed = True
        self._idle.clear()
        for child in self._busy.copy():
            child.process.kill()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError(CLOSED)

    def _try(self, form: Form) -> Verdict | None:
        """A process that is not put back among the idle is dropped, which ends it."""
        self._check_open()
        try:
            child, channel = self._take_process()
            self._busy.add(child)
            try:
                self._check_open()  # `close` may have missed this one
                channel.send(form)
                while not (verdicts := channel.receive()):
                    pass
            finally:
                self._busy.discard(child)
        except (EOFError, ConnectionError):
            self._check_open()
            return None
        except OSError as error:
            raise EngineError(f"No process could be started to check a grammar: {error}") from None
        self._idle.append((child, channel))
        return verdicts[0]

    def _take_process(self) -> tuple[Child, Channel[Verdict, Alphabet | Form]]:
        try:
            while not (idle := self._idle.pop())[0].alive:
                pass
            return idle
        except IndexError:
            child = Child("headrace.frontend.grammar_trial")
            channel = Channel[Verdict, Alphabet | Form](child.connection, Verdict)
            channel.send(self._alphabet)
            return child, channel


def _form(params: StructuredOutputsParams, backend: str) -> Form:
    fields = asdict(params)
    given = [item for item in fields.items() if item[1] is not None and item[1] is not False]
    if len(given) != 1:
        raise RequestError(f"{PARAM} must set exactly one of {', '.join(fields)}.", PARAM)
    kind, value = ("json", {"type": "object"}) if params.json_object else given[0]
    if kind == "grammar" and not GBNF.search(str(value)):
        backend = "guidance"  # it is Lark, as are the grammars that enforce tool calls
    elif kind == "grammar" and backend != "xgrammar":
        raise _refusal(f"it is GBNF, which needs {SETTING}.backend to be xgrammar")
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(str(error)) from None
    if len(text) > MOST_CHARACTERS:
        raise _refusal(f"it has {len(text)} characters, and may have {MOST_CHARACTERS}")
    return Form(kind, text, backend)


def _refusal(fault: str) -> RequestError:
    reason = " ".join(fault[:300].split()).rstrip(".")
    return RequestError(f"{PARAM} is not valid: {reason}.", PARAM)
