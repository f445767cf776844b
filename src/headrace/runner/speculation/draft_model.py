"""A smaller model with the same vocabulary, as a drafter."""

from headrace.models.loader import LoadedModel
from headrace.runner.forward import Forward, graph_shapes, verifying_shapes
from headrace.runner.speculation.drafter import Drafter, Stage, Step


class DraftModel(Drafter):
    """It computes every token that the target does, so that any cached page serves them both."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self._loaded, self.model, self.grouped = model, model.module, model.module.grouped

    def attach(self, stage: Stage) -> None:
        self._stage = stage
        self._forward = Forward(stage.platform, self._loaded, stage.before, drafts=True)

    def record(self) -> None:
        stage, rows = self._stage, len(self._stage.tables[0].lengths)
        if self.model.recordable:
            verifying = verifying_shapes(rows, stage.max_tokens, stage.most_drafts)
            self._forward.record(graph_shapes(rows, stage.max_tokens) + verifying)

    def follow(self, step: Step) -> None:
        self._forward.copy_rows(step.slots, step.query_starts)
        if step.longest:
            self._forward.all_hidden(step.counts, [], step.longest)
        else:
            self._forward.last_hidden(step.counts, [])

    def propose(self, slots: list[int], count: int) -> None:
        ops, table, ones = self._stage.platform.ops, self._stage.before[0], [1] * len(slots)
        rows, query_starts = self._forward.load_rows(slots, ones)
        for _ in range(count):
            logits = self.model.head(self._forward.last_hidden(ones, []))
            drawn = ops.sample(logits, self._stage.sampling, rows, table.lengths)
            ops.advance(table, rows, query_starts, drawn)
