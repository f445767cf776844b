"""The policy, over models that have no engine."""

import asyncio
import random
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from headrace.api.faults import PushedBack
from headrace.config.catalog import read_catalog
from headrace.config.engine import EngineConfig
from headrace.config.server import ServerConfig
from headrace.errors import StartupError
from headrace.serving.shelf import model as model_module
from headrace.serving.shelf import shelf as shelf_module
from headrace.serving.shelf.inspection import check_entries
from headrace.serving.shelf.model import Loaded
from headrace.serving.shelf.shelf import Shelf
from tests.serving.fixtures import PATIENCE

BUDGET = 10


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(shelf_module, "CHECK_SECONDS", 0.005)


def catalog(models, **settings):
    server = ServerConfig(**{"memory_budget_bytes": BUDGET} | settings)
    return read_catalog(server, EngineConfig(model=""), models)


class Stage(Shelf):
    def __init__(self, sizes, resident="", **settings):
        models = [
            {"model": name, "max_memory_bytes": size, "resident": name == resident}
            for name, size in sizes.items()
        ]
        super().__init__(catalog(models, **settings), lambda entry: None, self.load, lambda _: None)
        self.up, self.peak, self.loads, self.broken = {}, 0, [], set()
        self.watch()

    @property
    def idle(self):
        return not any(model.users for model in self.models)

    def load(self, entry):
        self.loads.append(name := entry.names[0])
        if name in self.broken:
            raise StartupError("Its weights are cut short.")
        self.up[name] = entry.memory
        self.peak = max(self.peak, sum(self.up.copy().values()))
        time.sleep(0.002)

        async def aclose():
            await asyncio.sleep(0.002)
            streams.failure = "closed"
            del self.up[name]

        streams = SimpleNamespace(failure=None, watch=lambda: None, aclose=aclose)
        engine = SimpleNamespace(outage=None)
        return Loaded(streams, SimpleNamespace(dispatcher=SimpleNamespace(engine=engine)), None)

    async def use(self, name, seconds=0.0):
        async with self.borrow(name) as loaded:
            await asyncio.sleep(seconds)
            assert self.find(name).loaded is loaded


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.002)


def test_the_idle_model_that_was_used_longest_ago_makes_room_and_a_resident_never_does():
    async def scene():
        shelf = Stage({"kept": 2, "a": 4, "b": 4, "c": 4}, resident="kept")
        assert shelf.unready
        await until(lambda: not shelf.unready)
        await asyncio.gather(*map(shelf.use, "aaa"))
        for name in "bac":
            await shelf.use(name)
        assert shelf.loads == ["kept", *"abc"] and set(shelf.up) == {"kept", "a", "c"}

    asyncio.run(scene())


def test_a_busy_model_outlasts_its_idle_timeout_and_another_models_patience():
    async def scene():
        shelf = Stage({"a": 6, "b": 6, "c": 4}, model_idle_timeout=0.02, model_wait_timeout=0.5)
        async with shelf.borrow("a"):
            with pytest.raises(PushedBack, match="'b' has no room"):
                await shelf.use("b")
            await shelf.use("a")
            await shelf.use("c")
        await until(lambda: not shelf.up)
        assert shelf.loads == ["a", "c"] and shelf.idle

    asyncio.run(scene())


def test_a_model_that_is_never_idle_takes_turns(monkeypatch):
    async def scene():
        shelf = Stage({"a": 6, "b": 6})
        async with AsyncExitStack() as running:
            await running.enter_async_context(shelf.borrow("a"))
            other = asyncio.create_task(shelf.use("b"))
            await until(lambda: shelf.find("b").waiters)
            await shelf.use("a")
            monkeypatch.setattr(shelf_module, "OVERDUE", 0)
            await until(lambda: shelf.find("a").yielding)
            later = asyncio.create_task(shelf.use("a"))
            await until(lambda: shelf.find("a").waiters)
        await asyncio.gather(other, later)
        assert shelf.loads == [*"aba"]

    asyncio.run(scene())


def test_requests_that_give_up_early_add_up_to_a_turn(monkeypatch):
    now = 100.0
    monkeypatch.setattr(shelf_module, "time", SimpleNamespace(monotonic=lambda: now))

    async def scene():
        nonlocal now
        shelf = Stage({"a": 6, "b": 6}, model_wait_timeout=300)
        async with shelf.borrow("a"):
            for later, overdue in [(0, False), (20, False), (20, True), (301, False)]:
                now += later
                impatient = asyncio.create_task(shelf.use("b"))
                await until(lambda: shelf.find("b").waiters and shelf.find("b").checked)
                await asyncio.sleep(0)
                assert shelf.find("a").yielding == overdue
                impatient.cancel()
                await asyncio.wait([impatient])

    asyncio.run(scene())


def test_a_model_that_has_served_since_has_no_old_claim_to_a_turn(monkeypatch):
    monkeypatch.setattr(shelf_module, "OVERDUE", 0)

    async def scene():
        shelf = Stage({"a": 6, "b": 6})
        a = shelf.find("a")
        async with shelf.borrow("a"):
            other = asyncio.create_task(shelf.use("b"))
            await until(lambda: a.yielding)
            impatient = asyncio.create_task(shelf.use("a"))
            await until(lambda: a.waiters)
            for task in (impatient, other):
                task.cancel()
                await asyncio.wait([task])
            await shelf.use("a")
        await asyncio.gather(shelf.use("b"), shelf.use("a"))
        assert shelf.loads == [*"aba"]

    asyncio.run(scene())


@pytest.mark.parametrize("fault", ["panic", "no thread"])
def test_however_a_load_fails_it_frees_its_memory(monkeypatch, fault):
    async def scene():
        shelf = Stage({"a": 6, "b": 6}, model_wait_timeout=5)
        await until(lambda: all(model.checked for model in shelf.models))
        with monkeypatch.context() as patch, pytest.raises(PushedBack, match="not be loaded"):
            if fault == "panic":  # as Rust's is, in tokenizers
                patch.setattr(shelf, "_load", Mock(side_effect=BaseException))
            else:
                patch.setattr("threading.Thread.start", Mock(side_effect=RuntimeError))
            await shelf.use("a")
        await shelf.use("b")

    asyncio.run(scene())


def test_a_failed_or_lost_model_is_loaded_again_and_only_all_together_are_an_outage(monkeypatch):
    async def scene():
        shelf = Stage({"a": 5, "b": 5})
        shelf.broken = {"a", "b"}
        for name in "aab":
            assert not shelf.outage
            with pytest.raises(PushedBack, match="cut short") as caught:
                await shelf.use(name)
            assert caught.value.retry_after > 50
        assert shelf.outage and shelf.loads == ["a", "b"]
        shelf.broken, shelf.find("a").retry_at = set(), 0
        await shelf.use("a")
        shelf.find("a").loaded.streams.failure = "It died."
        await shelf.use("a")
        assert not shelf.outage and shelf.loads == [*"abaa"]

    monkeypatch.setattr(model_module, "FIRST_PAUSE_SECONDS", 60)
    asyncio.run(scene())


def test_an_outage_ends_with_no_request_and_no_more_is_loaded_than_ends_it(monkeypatch):
    async def scene():
        shelf = Stage({"a": 6, "b": 6, "c": 6})
        shelf.broken = {"a", "b", "c"}
        for name in "abc":
            with pytest.raises(PushedBack, match="cut short"):
                await shelf.use(name)
        assert shelf.outage
        shelf.broken = {"a"}
        for model in shelf.models:
            model.retry_at -= 60
        await until(lambda: not shelf.outage)
        assert shelf.loads.count("b") + shelf.loads.count("c") == 3 and len(shelf.up) == 1

    monkeypatch.setattr(model_module, "FIRST_PAUSE_SECONDS", 60)
    asyncio.run(scene())


@pytest.mark.parametrize("overdue", [0, 0.1])
def test_a_crowd_is_served_within_the_budget_though_some_leave(monkeypatch, overdue):
    async def scene():
        shelf, dice = Stage({"kept": 1, "a": 2, "b": 4, "c": 5, "d": 9}, "kept"), random.Random(0)

        async def client():
            for _ in range(20):
                name = dice.choice(shelf.models).name
                task = asyncio.create_task(shelf.use(name, dice.random() / 200))
                if dice.random() < 0.3:
                    await asyncio.sleep(dice.random() / 200)
                    if task.cancel():
                        continue
                await task

        await asyncio.gather(*(client() for _ in range(12)))
        await until(lambda: shelf.idle)
        assert shelf.peak == BUDGET and len(shelf.loads) > 10

    monkeypatch.setattr(shelf_module, "OVERDUE", overdue)
    asyncio.run(scene())


KEPT = {"model": "kept", "resident": True, "max_memory_bytes": 4}


@pytest.mark.parametrize(
    ("models", "settings", "words"),
    [
        ([{"model": "a", "max_memory_bytes": 11}], {}, "a can never fit"),
        ([KEPT, {"model": "a", "max_memory_bytes": 7}], {}, "resident models keep 4"),
        ([{"model": "a", "resident": True}], {}, "needs max_memory_bytes"),
        ([KEPT], {"memory_budget_bytes": None}, "needs memory_budget_bytes"),
        ([KEPT], {"served_model_name": ("x",)}, "in each"),
        ([KEPT, {"model": "a", "served_model_name": ("kept",)}], {}, "Two models are named kept"),
        ([{"model": "a", "lora_modules": ("x=y",)}], {}, "needs enable_lora"),
    ],
)
def test_a_mistake_in_the_list_is_named(models, settings, words):
    with pytest.raises(StartupError, match=words):
        check_entries(catalog(models, **settings))
