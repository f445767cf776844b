"""What one step may still spend, and how much of it a row can take."""

from headrace.protocol.cache import Capacity
from headrace.scheduling.sequence import Sequence


class Budget:
    """Tokens to compute, and as many again for the encoders of pictures and recordings."""

    def __init__(self, capacity: Capacity, running: int) -> None:
        self.tokens = self._encoder = self._full = capacity.max_num_batched_tokens
        # In a pipeline each step takes a share of the decoding requests, so every stage has one.
        self.decoders = -(-running // capacity.stages)
        self.reserved, self.pace = 0, self._full  # of the lane whose turn it is
        self._for_prompts = 0  # spent so far
        self._whole_prompts = capacity.whole_prompts
        self._backlog = False  # a row in this step leaves tokens for the next

    @property
    def spent(self) -> bool:
        """Whether the lane whose turn it is can start no more requests."""
        return self.tokens <= self.reserved or self._for_prompts >= self.pace

    def fit(self, sequence: Sequence, start: int, gap: int, spared: int = 0) -> int:
        """How many of the `gap` tokens from `start` to compute now, which may be none.

        It leaves `spared` tokens to others, unless it could then not move at all.
        """
        if (paced := self.pace - self._for_prompts) <= 0:
            return 0
        if self._whole_prompts:
            return gap if gap <= self.tokens else 0
        end = start + max(1, min(gap, paced, self.tokens - self.reserved - spared))
        end = min([end, *(stop for stop in sequence.stops if stop > start)])
        if (end := sequence.cut_before(end)) == start:  # an item that cannot be split begins here
            end = next(item.stop for item in sequence.request.media if item.stop > start)
            if end - start > self.tokens:
                return 0
        left = self._encoder
        for item in sequence.unencoded:
            # What one token needs has a step's budget to itself, if it costs more than that.
            alone = self._full == (self._encoder if item.start <= start else left)
            dear = item.cost > left and not alone
            # Behind a backlog a row gets few tokens, and would need the encoding for many steps.
            if item.start < end and (dear or (self._backlog and end < item.stop)):
                return max(0, item.start - start)
            left -= item.cost
        return end - start

    def spend(self, sequence: Sequence, tokens: int) -> None:
        """Pay for a row that begins at `sequence.planned`."""
        self.tokens -= tokens
        if tokens > 1 or sequence.planned < len(sequence.request.prompt):
            self._for_prompts += tokens
        if sequence.planned + tokens < sequence.length:
            self._backlog = True
        while sequence.unencoded and sequence.unencoded[0].start < sequence.planned + tokens:
            self._encoder -= sequence.unencoded.pop(0).cost
