"""The one parser, which splits an answer into reasoning, text and calls as it arrives."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.frontend.chat.arguments import json_object, pairs_object, rest_of_object
from headrace.frontend.chat.events import CallArguments, CallStart, Event, Reasoning, Text
from headrace.frontend.chat.formats import NAME, ThoughtFormat, ToolFormat, atoms
from headrace.frontend.chat.scanner import KEY_RUN, SPACE, Reading, Scanner


class Parser:
    """Whitespace beside reasoning and calls is dropped. What only looks like a call is text."""

    def __init__(
        self,
        calls: ToolFormat | None,
        thoughts: ThoughtFormat | None,
        schemas: Mapping[str, Mapping[str, Any]],
        *,
        thinking: bool = False,
        parallel: bool = True,
    ) -> None:
        """`schemas` are by tool. `thinking` says that the prompt has opened the reasoning."""
        self._calls, self._thoughts, self._schemas = calls, thoughts, schemas
        self._parallel = parallel
        self.reasoned = False
        self.called = False
        """Whether there were calls, and the text did not end inside the arguments of one."""
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._index = -1
        self._space: list[str] = []  # held until it is known what follows
        self._gap = ""  # sets the next text off from an earlier message's
        self._after_mark = self._spoke = False
        self._reading = self._read(thinking)

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read(self, thinking: bool) -> Reading[None]:
        scanner, calls, thoughts = self._scanner, self._calls, self._thoughts
        patterns = list(thoughts.framing if thoughts else ())
        if calls and not calls.unmarked:
            patterns += [calls.opening] if calls.opening else [calls.head, *calls.other_heads]
        marks = tuple(atoms(pattern)[0] for pattern in patterns)
        if thinking:
            yield from self._reasoning()
        while True:
            if not self._spoke:
                self._say((yield from scanner.run(SPACE)))
            elif marks:
                yield from scanner.stream(marks, self._say)
            else:  # nothing can follow but text, so no whitespace need wait
                self._emit_text("")
                yield from scanner.stream((), self._emit_text)
            if not (character := (yield from scanner.peek())):
                break
            if (yield from self._marked_part()):
                self._mark()
            else:
                scanner.at += 1
                self._say(character)
        self._emit_text("")

    def _marked_part(self) -> Reading[bool]:
        """Read whatever starts here, unless that is text."""
        scanner, calls, thoughts = self._scanner, self._calls, self._thoughts
        # An answer may well speak of think tags, so they count only before it.
        may_think = thoughts and (thoughts.framing or not self._spoke)
        if thoughts and may_think and (yield from scanner.has(thoughts.opening)):
            yield from self._reasoning()
            return True
        if calls and not (calls.unmarked and self._spoke) and (yield from self._section(calls)):
            return True
        for pattern in thoughts.framing if thoughts else ():
            if (yield from scanner.has(pattern)):
                self._gap = "\n\n" if self._spoke else ""
                return True
        return False

    def _reasoning(self) -> Reading[None]:
        assert self._thoughts
        self.reasoned = True
        self._mark()
        mark = yield from self._scanner.stream((self._thoughts.closing,), self._think)
        self._scanner.at += len(mark)
        self._mark()

    def _section(self, calls: ToolFormat) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        if not ((yield from scanner.has(calls.opening)) and (yield from self._call(calls))):
            scanner.at = start
            return False
        while True:
            yield from scanner.match(calls.separator)
            if not (yield from self._call(calls)):
                yield from scanner.match(calls.closing)
                return True

    def _call(self, calls: ToolFormat) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        for head in (calls.head, *calls.other_heads):
            name = yield from scanner.match(head)
            if name and self._may_call(calls, name):
                yield from scanner.run(SPACE)
                if (yield from self._arguments_follow(calls)):
                    yield from self._arguments(calls, name)
                    return True
            scanner.at = start
        for before in calls.envelopes:
            if (yield from self._envelope(calls, before)):
                return True
            scanner.at = start
        return False

    def _arguments_follow(self, calls: ToolFormat) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        found = (yield from scanner.peek()) in ("{", "")
        if calls.pairs and not found:
            found = bool((yield from scanner.match(calls.pairs.before, KEY_RUN)))
            found = found or (yield from scanner.has(atoms(calls.tail)[0]))
        scanner.at = start
        return found

    def _arguments(self, calls: ToolFormat, name: str) -> Reading[None]:
        scanner, tail = self._scanner, atoms(calls.tail)
        self._begin(name)
        if not (first := (yield from scanner.peek())):
            return
        if calls.pairs and first != "{":
            schema = self._schemas.get(name, {})
            closed = yield from pairs_object(scanner, calls, schema, self._argue)
            # Without this mark, more arguments may have been meant.
            if closed := closed and (yield from scanner.has(atoms(calls.tail)[0])):
                self._argue("}")
            tail = tail[1:]
        else:
            closed = yield from json_object(scanner, self._argue)
        self.called = closed or not self._shown
        if calls.envelopes and (yield from scanner.has(",")):  # more keys follow
            yield from rest_of_object(scanner)
        yield from self._skip(tail)

    def _envelope(self, calls: ToolFormat, before: str) -> Reading[bool]:
        """A call whose name does not come first cannot start until all of it is there."""
        scanner = self._scanner
        if not (yield from scanner.has(before + "{")):
            return False
        start = scanner.at - 1
        yield from rest_of_object(scanner)
        try:
            call = msgspec.json.decode(scanner.text[start : scanner.at])
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            return False
        if not (isinstance(name, str) and self._may_call(calls, name) and type(arguments) is dict):
            return False
        self._begin(name)
        self._argue(json.dumps(arguments, ensure_ascii=False))
        self.called = True
        yield from self._skip(atoms(calls.tail)[1:])  # its brace has been read
        return True

    def _skip(self, tail: tuple[str, ...]) -> Reading[None]:
        """Take as much of it as the model wrote."""
        for atom in tail:
            yield from self._scanner.match(atom)

    def _may_call(self, calls: ToolFormat, name: str) -> bool:
        # A marked call of an unknown tool goes to the client, who can tell the model so.
        return name in self._schemas if calls.unmarked else bool(NAME.fullmatch(name))

    @property
    def _shown(self) -> bool:
        return self._parallel or self._index == 0

    def _begin(self, name: str) -> None:
        self._index += 1
        if self._shown:
            self.called = False
            self._events.append(CallStart(self._index, f"call_{secrets.token_hex(12)}", name))

    def _argue(self, text: str) -> None:
        if not (text and self._shown):
            return
        if self._events and isinstance(last := self._events[-1], CallArguments):
            self._events[-1] = CallArguments(self._index, last.text + text)
        else:
            self._events.append(CallArguments(self._index, text))

    def _mark(self) -> None:
        self._space, self._after_mark = [], True

    def _trim(self, text: str) -> str:
        """What can be shown now, of the held whitespace and this text."""
        text = text.lstrip() if self._after_mark else text
        if not (shown := text.rstrip()):  # a model may write thousands of blanks in a row
            self._space.append(text)
            return ""
        held, self._space, self._after_mark = self._space, [text[len(shown) :]], False
        return "".join(held) + shown

    def _think(self, text: str) -> None:
        if shown := self._trim(text):
            self._events.append(Reasoning(shown))

    def _say(self, text: str) -> None:
        if shown := self._trim(text):
            self._add_text(self._gap + shown)
            self._spoke, self._gap = True, ""

    def _emit_text(self, text: str) -> None:
        text, self._space = "".join(self._space) + text, []
        if text:
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], Text):
            self._events[-1] = Text(last.text + text)
        else:
            self._events.append(Text(text))
