"""A smaller model with the same vocabulary, as a drafter."""

from collections import Counter

from torch import Tensor

from headrace.models.loader import LoadedModel
from headrace.runner.forward import Forward, graph_shapes, verifying_shapes
from headrace.runner.speculation.drafter import Drafter, Stage, Step

MOST_BEHIND = 64  # tokens of one request


class DraftModel(Drafter):
    """It computes every token that the target does, so that any cached page serves them both.

    While it is not asked for drafts it falls behind, and then reads many tokens in one pass.
    """

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self._loaded, self.model, self.grouped = model, model.module, model.module.grouped

    def attach(self, stage: Stage) -> None:
        self._stage, self._behind = stage, Counter[int]()  # tokens, by slot
        self._forward = Forward(stage.platform, self._loaded, stage.before, drafts=True)

    def record(self) -> None:
        stage, rows = self._stage, len(self._stage.tables[0].lengths)
        if self.model.recordable:
            verifying = verifying_shapes(rows, stage.max_tokens, stage.most_drafts)
            self._forward.record(graph_shapes(rows, stage.max_tokens) + verifying)

    def release(self, slot: int) -> None:
        if slot in self._behind:
            self._catch_up(self._stage.tables[0].computed)

    def follow(self, step: Step) -> None:
        stage, behind = self._stage, self._behind
        if behind and (not step.plain or behind.total() + len(step.plain) > stage.max_tokens):
            self._catch_up(stage.before[0].computed)
        if step.plain and stage.keeps_pages:
            behind.update(step.plain)
            if max(behind.values()) == MOST_BEHIND:
                self._catch_up(stage.tables[0].computed)
            return
        self._forward.copy_rows(step.slots, step.query_starts)
        if step.longest:
            self._forward.all_hidden(step.counts, [], step.longest)
        else:
            self._forward.last_hidden(step.counts, [])

    def propose(self, slots: list[int], count: int) -> None:
        ops, table, ones = self._stage.platform.ops, self._stage.before[0], [1] * len(slots)
        if self._behind:
            self._catch_up(table.computed)
        rows, query_starts = self._forward.load_rows(slots, ones)
        for _ in range(count):
            logits = self.model.head(self._forward.last_hidden(ones, []))
            drawn = ops.sample(logits, self._stage.sampling, rows, table.lengths)
            ops.advance(table, rows, query_starts, drawn)

    def _catch_up(self, ends: Tensor) -> None:
        """Compute what it has put off, which reaches to `ends` in each slot."""
        counts, computed = [*self._behind.values()], self._stage.before[0].computed
        slots, query_starts = self._forward.load_rows([*self._behind], counts)
        reached = ends[slots]
        computed[slots] = reached - query_starts.diff()
        self._forward.last_hidden(counts, [])
        computed[slots] = reached
        self._behind.clear()
