"""Writes a trace of some of the engine's steps."""

import logging
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import msgspec
import torch
from msgspec import Meta

from headrace.config.checking import Invalid, build_record, refuse_unknown
from headrace.errors import StartupError
from headrace.protocol.messages import Load
from headrace.protocol.request import Update

logger = logging.getLogger(__name__)


class Stepping(Protocol):
    @property
    def idle(self) -> bool: ...

    @property
    def load(self) -> Load: ...

    def step(self) -> list[Update]: ...


class Options(msgspec.Struct, frozen=True):
    """The entries of `profiler_config`."""

    torch_profiler_dir: Annotated[str, Meta(min_length=1)]
    profiler: Literal["torch"] = "torch"
    delay_iterations: Annotated[int, Meta(ge=0)] = 0
    max_iterations: Annotated[int, Meta(ge=0)] = 20  # 0 is no limit
    torch_profiler_with_stack: bool = False
    torch_profiler_record_shapes: bool = False


class Profile:
    """One trace, which ends after `max_iterations` steps or when the engine has no more work."""

    def __init__(self, entries: dict[str, Any]) -> None:
        refuse_unknown(entries, Options.__struct_fields__, "entry for profiler_config")
        try:
            self._options = build_record(Options, entries)
        except Invalid as error:
            which = f"'s {error.field}" if error.field in entries else ""
            raise StartupError(f"profiler_config{which} is not valid: {error.problem}.") from None
        try:
            self._folder = Path(self._options.torch_profiler_dir).expanduser()
            self._folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self._folder, os.W_OK):
                raise PermissionError(f"{self._folder} is read-only")
        except (OSError, RuntimeError, ValueError) as error:
            raise StartupError(f"torch_profiler_dir cannot be written to: {error}.") from None
        self._steps = -self._options.delay_iterations  # how many have been traced
        self._profiler: torch.profiler.profile | None = None

    def step(self, engine: Stepping) -> list[Update]:
        """Stands in for `engine.step`. The trace is on disk before its last updates go out."""
        options = self._options
        if self._steps == 0 and self._profiler is None and not engine.idle:
            self._profiler = torch.profiler.profile(
                with_stack=options.torch_profiler_with_stack,
                record_shapes=options.torch_profiler_record_shapes,
            )
            self._profiler.start()
        name = f"step {options.delay_iterations + self._steps}"
        with torch.profiler.record_function(name) if self._profiler else nullcontext():
            updates = engine.step()
        # A turn spent waiting for an adapter, a grammar or a transfer is not a step.
        self._steps += bool(updates or engine.load.running)
        ended = engine.idle or self._steps == options.max_iterations
        if self._profiler and self._steps and ended:
            self._write(self._profiler)
            self._profiler = None
        return updates

    def _write(self, profiler: torch.profiler.profile) -> None:
        path = self._folder / f"headrace-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
        try:
            profiler.stop()
            profiler.export_chrome_trace(str(path))
            logger.info(
                "Traced %d steps into %s (%d bytes)", self._steps, path, path.stat().st_size
            )
        except (OSError, RuntimeError) as error:  # no request should fail for that
            logger.error("The trace could not be written to %s: %s", path, error)
