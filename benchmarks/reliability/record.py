"""What a soak has seen so far, and the verdict on it."""

import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

import psutil
from reliability.subject import Subject, device_size, resident_bytes
from reliability.traffic import Call

SETTLE_SECONDS = 20
QUIET_SECONDS = 1.2  # by when the server and its engine have given their free memory back
LEAST_ROUNDS = 6
# The last third of the rounds may stand this far above the middle third. The first warms up.
SLACK_SHARE, SLACK_MEBIBYTES, SLACK_DESCRIPTORS = 0.02, 2, 2
SLACK_DEVICE_MEBIBYTES = 64  # between its lowest and highest readings of the whole run
HELD = (
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "headrace:replica_requests",
)
TROUBLE = re.compile(r"^.*(?:Traceback|ERROR|out of memory|MemoryError).*$", re.MULTILINE)


@dataclass
class Record:
    subject: Subject
    wanted: list[str]  # counters that must move, or the run did not test what it claims to
    device_share: float | None  # the server's gpu_memory_utilization, or None on the CPU
    started: float = field(default_factory=time.monotonic)
    endings: Counter[str] = field(default_factory=Counter)
    answered: Counter[str] = field(default_factory=Counter)  # by kind
    faults: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)
    levels: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    rounds: int = 0
    device_levels: list[int] = field(default_factory=list)  # MiB, under load and at rest

    @property
    def progress(self) -> str:
        endings = ", ".join(f"{count} {name}" for name, count in sorted(self.endings.items()))
        seconds = time.monotonic() - self.started
        return f"{seconds:4.0f} s: {self.endings.total()} requests: {endings}"

    def end(self, call: Call, ending: str) -> None:
        self.endings[ending] += 1
        if not call.must_refuse:
            self.answered[call.kind] += ending == "answered"

    def fault(self, call: Call, seed: str, error: Exception) -> None:
        self.endings["WRONG"] += 1
        what = f"{seed} {call.kind} {call.manner} {call.route}: {error!r:.400}"
        self.faults.append(what)
        if len(self.faults) <= 20:
            print(f"WRONG {what}\n  {call.body!r:.600}", flush=True)

    def watch_device(self) -> None:
        """An idle engine gives memory back, so readings at rest alone could hide a rise."""
        if self.device_share:
            self.device_levels.append(self.subject.device_mebibytes())

    def rest(self) -> None:
        """With no client left, the server must come to hold nothing. Then it is measured."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while True:
            time.sleep(QUIET_SECONDS)
            self.counters = self.subject.metrics()
            held = {n: self.counters.get(n) for n in HELD if self.counters.get(n) != 0}
            if not held or time.monotonic() > deadline:
                break
        self.rounds += 1
        self.leaks += [f"round {self.rounds}: {held}"] * bool(held)
        levels: dict[str, float] = defaultdict(float)
        for role, process in self.subject.processes():
            with suppress(psutil.Error):
                levels[f"{role} MiB"] += resident_bytes(process) / 2**20
                levels[f"{role} descriptors"] += process.num_fds()
        for name, level in levels.items():
            self.levels[name].append(level)
        shown = ", ".join(f"{name} {level:.0f}" for name, level in levels.items())
        print(f"{self.progress}\n        at rest: {held or 'no page held'}; {shown}", flush=True)

    def verdict(self) -> bool:
        trouble = TROUBLE.findall(self.subject.log)
        restarts = self.counters.get("headrace:replica_restarts_total")
        alive = self.subject.process.poll() is None
        checks = [
            ("every request ended well", not self.faults, f"{len(self.faults)} did not"),
            ("no error in the log", not trouble, f"{len(trouble)} lines {trouble[:3]}"),
            ("no restart", alive and restarts == 0, f"{restarts} restarts, alive: {alive}"),
            ("no leaked page", self.rounds and not self.leaks, f"{self.leaks[:3]}"),
            ("every kind was answered", all(self.answered.values()), f"{dict(self.answered)}"),
            *((name, self.counters[name], f"{self.counters[name]:.0f}") for name in self.wanted),
            ("enough rounds to judge memory", self.rounds >= LEAST_ROUNDS, f"{self.rounds}"),
            *(_flat(name, levels) for name, levels in self.levels.items()),
            *(_steady(self.device_levels, self.device_share) if self.device_share else ()),
        ]
        for name, holds, detail in checks:
            print(f"{'ok  ' if holds else 'FAIL'} {name}: {detail:.600}")
        if first := TROUBLE.search(log := self.subject.log):
            print(f"The log, from its first error:\n{log[first.start() :][:4000]}")
        passed = all(holds for _, holds, _ in checks)
        print(f"{'PASS' if passed else 'FAIL'} after {self.progress}", flush=True)
        return passed


def _flat(name: str, levels: list[float]) -> tuple[str, bool, str]:
    third = max(1, len(levels) // 3)
    middle, last = median(levels[-2 * third : -third] or levels), median(levels[-third:])
    slack = max(SLACK_MEBIBYTES, SLACK_SHARE * middle)
    if name.endswith("descriptors"):
        slack = SLACK_DESCRIPTORS
    return f"flat {name}", last - middle <= slack, " ".join(f"{level:.0f}" for level in levels)


def _steady(levels: list[int], share: float) -> list[tuple[str, bool, str]]:
    least, most, size = min(levels, default=0), max(levels, default=0), device_size()
    if not (least and size):
        return [("the device's memory was read", False, "nvidia-smi did not always give it")]
    spread = f"{least} to {most} in {len(levels)} readings"
    return [
        ("flat device MiB", most - least <= SLACK_DEVICE_MEBIBYTES, spread),
        ("within the device's share", most <= share * size, f"{most} of {share * size:.0f} MiB"),
    ]
