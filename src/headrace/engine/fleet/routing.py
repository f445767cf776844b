"""Which replica takes a request."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from itertools import count, takewhile

from headrace.config.engine import EngineConfig
from headrace.protocol.cache import Capacity
from headrace.protocol.request import Request

BLOCK = 32  # tokens
SLACK_SHARE, LEAST_SLACK = 0.25, 2


def most_to_bear(least: int, slots: int) -> float:
    """The load up to which a replica gets its prefixes' requests, if the idlest has `least`."""
    return least + max(LEAST_SLACK, min(least, slots) * SLACK_SHARE)


class Router:
    """Round-robin."""

    def __init__(self) -> None:
        self._turns, self._last_turn = count(1), defaultdict[int, int](int)

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the count of open requests of each replica that could take it."""
        return self._take_turn(min(loads, key=self._last_turn.__getitem__))

    def reset(self, replica: int, capacity: Capacity) -> None:
        """It has started, with an empty cache."""

    def _take_turn(self, replica: int) -> int:
        self._last_turn[replica] = next(self._turns)
        return replica


class PrefixRouter(Router):
    """The longest cached prefix among the replicas that are not much busier than the idlest.

    It infers what a replica has cached from what it has sent there, which costs the engines
    nothing, and is right even for requests that arrive together. A wrong guess only costs time.
    """

    def __init__(self, caching: bool) -> None:
        super().__init__()
        self._caching = caching
        self._sent: dict[int, OrderedDict[int, None]] = {}  # blocks, least recently used first
        self._capacities: dict[int, Capacity] = {}

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        blocks, least = _blocks(request) if self._caching else [], min(loads.values())

        def cost(replica: int) -> tuple[int, int, int]:
            known = sum(1 for _ in takewhile(self._sent[replica].__contains__, blocks))
            return -known, loads[replica], self._last_turn[replica]

        def has_room(replica: int) -> bool:
            return loads[replica] <= most_to_bear(least, self._capacities[replica].max_num_seqs)

        chosen = min(filter(has_room, loads), key=cost)
        self._remember(chosen, blocks)
        return self._take_turn(chosen)

    def reset(self, replica: int, capacity: Capacity) -> None:
        self._sent[replica], self._capacities[replica] = OrderedDict(), capacity
        self._caching &= capacity.resumes_at_pages and not capacity.whole_prompts

    def _remember(self, replica: int, blocks: list[int]) -> None:
        sent, capacity = self._sent[replica], self._capacities[replica]
        for block in reversed(blocks):  # as in the cache, a prefix is evicted from its end
            sent[block] = None
            sent.move_to_end(block)
        while len(sent) * BLOCK > capacity.num_pages * capacity.page_size:
            sent.popitem(last=False)


def router_for(config: EngineConfig) -> Router:
    if config.data_parallel_size == 1 or config.data_parallel_routing == "round-robin":
        return Router()
    return PrefixRouter(config.enable_prefix_caching)


def _blocks(request: Request) -> list[int]:
    """A chain of hashes over all that the prefix cache's keys cover."""
    items = defaultdict[int, list[bytes]](list)
    for item in request.media:
        items[item.start // BLOCK].append(item.key)
    chain, blocks = hash((request.cache_salt, request.adapter and request.adapter.key)), []
    for index, tokens in enumerate(zip(*[iter(request.prompt)] * BLOCK, strict=False)):
        blocks.append(chain := hash((chain, tokens, *items.get(index, ()))))
    return blocks
