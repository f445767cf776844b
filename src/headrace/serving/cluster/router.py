"""Which replica on a cluster takes a request. Every ingress has a router of its own."""

from hashlib import sha256
from itertools import count
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter

from headrace.engine.fleet.routing import most_to_bear


class AffinityRouter(FIFOMixin, RequestRouter):  # type: ignore[misc]
    """Rendezvous hashing with bounded loads.

    All routers agree on a conversation's home without a word between them, and a replica that
    comes or goes moves only its own share of conversations.
    """

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        affinity = pending_request and pending_request.kwargs.get("affinity")
        if not (affinity and candidate_replicas):
            return [candidate_replicas]  # of which Serve takes the idlest
        known = self.replica_queue_len_cache
        loads = [known.get(each.replica_id) or 0 for each in candidate_replicas]
        most = most_to_bear(min(loads), candidate_replicas[0].max_ongoing_requests // 2)
        home = max(
            (each for each, load in zip(candidate_replicas, loads, strict=True) if load <= most),
            key=lambda each: sha256(affinity + each.replica_id.unique_id.encode()).digest(),
        )
        return [[home], candidate_replicas]


class RoundRobinRouter(FIFOMixin, RequestRouter):  # type: ignore[misc]
    def initialize_state(self) -> None:
        self._turns = count()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        turn = next(self._turns) % max(1, len(candidate_replicas))
        return [candidate_replicas[turn : turn + 1], candidate_replicas]
