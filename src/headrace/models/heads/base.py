"""What a drafter asks of a head."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from headrace.errors import StartupError
from headrace.layers.attention import CachedAttention
from headrace.models.heads.blocks import Attention
from headrace.models.heads.target import Target, Vocabulary
from headrace.ops.batch import Batch


class Head(nn.Module, ABC):
    hidden_size: int
    vocabulary: Vocabulary
    tapped_layers: tuple[int, ...] = ()
    """It reads what enters these blocks of its target, or else the target's last hidden state."""

    def fuse(self, features: Tensor) -> Tensor:
        """From what it reads of each token to a state, [tokens, hidden_size]."""
        return features

    @abstractmethod
    def store(self, batch: Batch, states: Tensor) -> None:
        """Cache the tokens that the target has computed. It may overwrite `states`."""

    def attending_to_store(self) -> list[CachedAttention]:
        """The layers for which `store` needs an attention plan."""
        return []


class ChainHead(Head):
    """It drafts a token a pass. Position p joins the state at p with the token at p + 1."""

    blocks: nn.ModuleList
    input_norms: nn.ModuleList  # of every block but the first

    @abstractmethod
    def enter(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """What the first attention is given, and the residual stream."""

    @abstractmethod
    def leave(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """From the last MLP's output to the input of the logits, and the next pass's state."""

    def forward(self, batch: Batch, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.leave(*self.blocks[-1](*self._until_last(batch, states), batch))

    def store(self, batch: Batch, states: Tensor) -> None:
        attention = self.blocks[-1].get_submodule("attention")
        run = attention.store if isinstance(attention, Attention) else attention
        run(self._until_last(batch, states)[0], batch)

    def attending_to_store(self) -> list[CachedAttention]:
        layers = [layer for layer in self.modules() if isinstance(layer, CachedAttention)]
        return layers[:-1] if isinstance(self.blocks[-1].attention, Attention) else layers

    def _until_last(self, batch: Batch, states: Tensor) -> tuple[Tensor, Tensor]:
        x, stream = self.enter(self.vocabulary.embed(batch.token_ids), states)
        for block, norm in zip(self.blocks, self.input_norms, strict=False):
            x, stream = norm(*block(x, stream, batch))
        return x, stream


def refuse_other_width(width: int, target: Target) -> None:
    if width != target.hidden_size:
        raise StartupError(
            f"It reads hidden states of width {width}, and its target's are {target.hidden_size} "
            "wide. Choose a head that was trained for this model."
        )
