"""One copy of the model: an engine process, and those that take its place."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from headrace.config.engine import EngineConfig
from headrace.engine.client import EngineClient
from headrace.engine.fleet.totals import add
from headrace.engine.vitals import CPU_STEP_SECONDS, DEVICE_STEP_SECONDS, LoadVitals, Vitals
from headrace.protocol.messages import Load, Ready, Vocabulary

logger = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 30
PROVEN_SECONDS = 60  # an engine that has been up this long is no failed restart
LOADING_SECONDS = 3600  # for a restart, which has nothing to download
AWAITED_SECONDS = 300  # after which an attempt to restart is no longer counted on


class Replica:
    """It is loading, up (`ready` is set), down (its engine has a `failure`), or `lost` for good."""

    def __init__(self, index: int, spawn: Callable[[], EngineClient], restarts: int) -> None:
        self.index, self._spawn, self._most_restarts = index, spawn, restarts
        self.engine = spawn()
        self.ready: Ready | None = None
        self.lost = False
        self.open = 0  # requests
        self.load = Load()  # of its present engine
        self.restarts = 0
        self._fruitless = 0  # restarts since it was last forgiven
        self._past = Load()  # what its earlier engines counted
        self._age = 0.0  # seconds in its present state
        self._vocabulary: Vocabulary | None = None

    @property
    def total(self) -> Load:
        return add(self._past, self.load)

    @property
    def awaited(self) -> bool:
        """Whether it can be expected back soon."""
        return not (self.ready or self.lost) and self._age < AWAITED_SECONDS

    @property
    def pause(self) -> float:
        """Seconds between the end of an engine and the start of the next."""
        return min(2**self._fruitless // 2, LONGEST_PAUSE_SECONDS)

    def start(self, config: EngineConfig, folder: Path) -> None:
        if self.index and config.log_level == "info":  # all would say much the same
            config = replace(config, log_level="warning")
        self._config, self._folder = config, folder
        self.engine.load(config, folder, self.index)
        self._vitals: Vitals = LoadVitals(self.engine.pid, LOADING_SECONDS, self.engine.local)

    def learn(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.engine.learn(vocabulary)

    def come_up(self, ready: Ready) -> None:
        usual = CPU_STEP_SECONDS if ready.on_cpu else DEVICE_STEP_SECONDS
        here = ready.on_cpu and self.engine.local
        self._vitals = Vitals(self.engine.pid, self._config.step_timeout or usual, here)
        self.ready, self._age = ready, 0

    def hear(self, load: Load) -> None:
        self.load, self._vitals.heard = load, True

    def forgive(self) -> None:
        """Start the count of its restarts again."""
        self._fruitless = 0

    def go_down(self, reason: str) -> None:
        self.engine.kill(reason)
        self._past = structs.replace(self.total, running=0, waiting=0, pages_in_use=0)
        self.ready, self.load, self.open, self._age = None, Load(), 0, 0
        self.lost = self._fruitless >= self._most_restarts

    def check(self, elapsed: float) -> str | None:
        """Let `elapsed` seconds pass. Returns why its engine must go, if it must."""
        self._age += elapsed
        if self.engine.failure:
            return None
        if self.ready and self._age >= PROVEN_SECONDS:
            self.forgive()
        return self._vitals.check(elapsed)

    def revive(self) -> bool:
        """Start an engine if one is due, and the last has let go of the device."""
        if not (self.engine.failure and self.engine.gone):
            return False
        self.engine.close()
        if self.lost or self._age < self.pause:
            return False
        self._fruitless += 1
        self.restarts += 1
        try:
            self.engine = self._spawn()
        except OSError as error:
            logger.error("No engine process could be started: %s", error)
            self.go_down(str(error))
            return False
        self.start(self._config, self._folder)
        if self._vocabulary:
            self.learn(self._vocabulary)
        return True
