"""Joins ranks through torch.distributed, with groups of our own and no default one.

Collectives are PyTorch operators that write in place, so that a CPU's recording notes them like
any other. A GPU's are queued on the current stream, and so become part of its graphs.
"""

import os
import socket
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, FileStore, PrefixStore, Store, TCPStore

from headrace.errors import EngineError, StartupError
from headrace.ops.mesh import Mesh, Shard, Stage
from headrace.platforms.base import Platform
from headrace.platforms.cpu.cores import allowed_cores

LOOPBACK = "127.0.0.1"
DESCRIPTORS = Path("/proc/self/fd")
# A rank that dies is noticed at once, by its socket. This is for one that stops and stays alive.
PATIENCE = timedelta(minutes=10)
LOADING_TIME = timedelta(days=1)  # for which a rank waits for another, which may be downloading


Venue = str | tuple[str, int]
"""Where ranks meet: at a file on one machine, or else at a host and a port."""


class CollectiveError(EngineError):
    """Most often it is the effect of another rank's failure."""


class Seat(NamedTuple):
    """Rank r is in stage r // width."""

    rank: int
    width: int
    stages: int
    whole_experts: bool = False
    address: str = LOOPBACK  # at which the others can reach it
    tenants: int = 1  # ranks on its device
    crowded: bool = False  # some device has several ranks
    local: bool = True  # all ranks are on one machine


class _Group(NamedTuple):
    backend: Any
    by_host: bool  # the backend cannot reach the device's memory

    def run(self, collective: Callable[..., Any], options: Any, *tensors: Tensor) -> None:
        """The result is written to the first of `tensors`."""
        options.asyncOp = False
        near = [tensor.cpu() for tensor in tensors] if self.by_host else tensors
        try:
            if (work := collective(*near, options)) is not None:
                work.wait()  # on a GPU it is the stream that waits
        except RuntimeError as error:
            raise CollectiveError(f"A rank could not reach the others: {error}") from error
        if self.by_host:
            tensors[0].copy_(near[0])


_groups: list[_Group] = []  # an operator can be handed only a number


def _all_reduce(x: Tensor, number: int) -> None:
    group = _groups[number]
    group.run(lambda x, how: group.backend.allreduce([x], how), dist.AllreduceOptions(), x)


def _all_gather(stacked: Tensor, x: Tensor, number: int) -> None:
    group, options = _groups[number], AllgatherOptions()
    group.run(group.backend._allgather_base, options, stacked.view(-1), x.view(-1))


def _hand_on(x: Tensor, number: int) -> None:
    """Within a pair of ranks, a broadcast from the first is a send and a receive."""
    group, options = _groups[number], dist.BroadcastOptions()
    options.rootRank = 0
    group.run(lambda x, how: group.backend.broadcast([x], how), options, x)


_library = torch.library.Library("headrace_ranks", "DEF")
for _schema, _kernel in {
    "all_reduce(Tensor(a!) x, int group) -> ()": _all_reduce,
    "all_gather(Tensor(a!) stacked, Tensor x, int group) -> ()": _all_gather,
    "hand_on(Tensor(a!) x, int group) -> ()": _hand_on,
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeExplicitAutograd")
_operators = torch.ops.headrace_ranks


def _summed(group: int, x: Tensor) -> Tensor:
    _operators.all_reduce.default(x := x.contiguous(), group)
    return x


def _stacked(group: int, size: int, x: Tensor) -> Tensor:
    _operators.all_gather.default(stacked := x.new_empty(size, *x.shape), x.contiguous(), group)
    return stacked


def _handed(group: int, x: Tensor) -> Tensor:
    _operators.hand_on.default(x := x.contiguous(), group)
    return x


def share_cores(tenants: int) -> None:
    """Call it before a platform is made."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), allowed_cores()) // tenants))


def open_venue(address: str) -> tuple[Venue, object]:
    """For ranks that reach this process at `address`. It lasts while the second result is kept.

    A `TCPStore` asks the name server about each of its sockets, even on loopback.
    """
    if address != LOOPBACK:
        listener = socket.create_server((address, 0))  # or it would listen on every interface
        port = listener.getsockname()[1]
        store = TCPStore(address, port, None, True, master_listen_fd=listener.detach())
        return (address, port), store
    if DESCRIPTORS.exists() and DESCRIPTORS.stat().st_uid == os.geteuid():
        nameless = tempfile.TemporaryFile()  # noqa: SIM115  (not even SIGKILL leaves it behind)
        return f"{DESCRIPTORS.resolve()}/{nameless.fileno()}", nameless
    folder = tempfile.TemporaryDirectory(prefix="headrace-")
    return f"{folder.name}/ranks", folder


def join(platform: Platform, venue: Venue, seat: Seat) -> None:
    """Wait for the other ranks, and set `platform.mesh`."""
    if platform.device.type != "cpu" and not _is_direct(platform.device, seat):
        platform.records_graphs = False  # a graph cannot wait for the host
    platform.mesh = form_mesh(platform.device, _enter(venue), seat)


def _enter(venue: Venue) -> Store:
    if not isinstance(venue, str):
        return TCPStore(*venue, timeout=LOADING_TIME)
    if venue.startswith("/proc/"):  # each use opens it anew, and its owner may reuse the number
        venue = f"{DESCRIPTORS}/{os.open(venue, os.O_RDWR)}"
    store = FileStore(venue)
    store.set_timeout(LOADING_TIME)
    return store


def form_mesh(device: torch.device, store: Store, seat: Seat) -> Mesh:
    (index, rank), rounds = divmod(seat.rank, seat.width), count()

    def group(name: str, rank: int, size: int) -> int:
        return open_group(device, PrefixStore(name, store), seat, rank, size)

    def exchange(value: Any, kind: Any) -> list[Any]:
        topic, ranks = f"round {next(rounds)}", range(seat.width * seat.stages)
        store.set(f"{topic} {seat.rank}", msgspec.json.encode(value).decode())
        return [msgspec.json.decode(store.get(f"{topic} {each}"), type=kind) for each in ranks]

    shard, links = Shard(), dict[str, Any]()
    if seat.width > 1:
        number = group(f"stage {index}", rank, seat.width)
        collectives = partial(_summed, number), partial(_stacked, number, seat.width)
        shard = Shard(rank, seat.width, *collectives, seat.whole_experts)
    if index > 0:
        links["receive"] = partial(_handed, group(f"link {index - 1} {rank}", 1, 2))
    if index < seat.stages - 1:
        links["send"] = partial(_handed, group(f"link {index} {rank}", 0, 2))
    return Mesh(shard, Stage(index, seat.stages, **links), exchange, seat.tenants)


def open_group(device: torch.device, store: Store, seat: Seat, rank: int, size: int) -> int:
    """The number by which the operators know a new group."""
    backends: Any = dist
    if _is_direct(device, seat):
        if seat.local:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        group = _Group(backends.ProcessGroupNCCL(store, rank, size, options), by_host=False)
    elif dist.is_gloo_available():
        options = backends.ProcessGroupGloo._Options()
        options._devices = [backends.ProcessGroupGloo.create_device(hostname=seat.address)]
        options._timeout, options._threads = PATIENCE, 1
        group = _Group(backends.ProcessGroupGloo(store, rank, size, options), device.type != "cpu")
    else:
        raise StartupError(f"torch {torch.__version__} was built without gloo. Install another.")
    _groups.append(group)
    return _groups.index(group)


def _is_direct(device: torch.device, seat: Seat) -> bool:
    """NCCL refuses two ranks on one GPU."""
    return device.type == "cuda" and dist.is_nccl_available() and not seat.crowded
