"""LoRA adapters, as the front end, the scheduler and the runner speak of them."""

from msgspec import Struct


class Adapter(Struct, frozen=True):
    """A PEFT folder that fits the model."""

    key: bytes  # a hash of its two files
    folder: str


class AdapterLoad(Struct):
    """An adapter takes a *place* on the device, from the adapter that had it."""

    place: int
    adapter: Adapter
    fault: str | None = None  # why it could not be read, on one rank or on all


class Adaptable(Struct, frozen=True, omit_defaults=True):
    """One of the model's matrices, or a stack of them, that adapters may change. Sizes are whole.

    A stack is named as its experts' projections are, with no index: `mlp.experts.up_proj`.
    """

    name: str
    outputs: int
    inputs: int
    experts: int = 0
    transposed: bool = False  # transformers keeps the stack as [experts, inputs, outputs]
    interleaved: bool = False  # and its gate and up rows by turns
