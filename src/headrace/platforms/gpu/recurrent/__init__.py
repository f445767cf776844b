"""The recurrent ops. Their kernels find the rows on the device, so one graph serves any batch."""

from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.recurrent import Decay
from headrace.platforms.gpu.recurrent.blocks import scan_blocks
from headrace.platforms.gpu.recurrent.conv import causal_conv
from headrace.platforms.gpu.recurrent.heads import Scan
from headrace.platforms.gpu.recurrent.norm import gated_rms_norm
from headrace.platforms.gpu.recurrent.rows import ANY_LENGTH
from headrace.platforms.gpu.recurrent.selective import selective_scan
from headrace.platforms.gpu.recurrent.tokens import scan_tokens

__all__ = [
    "causal_conv", "gated_delta_rule", "gated_rms_norm", "selective_scan", "state_space_scan",
]  # fmt: skip

SHORT_ROW = 8  # up to this many tokens, a row goes through them one by one
WIDEST_BLOCK_KEY = 128  # on an H100 with Triton 3.6, blocks of 256 give wrong outputs


def state_space_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    steps: Tensor,
    decay: Decay,
    skip: Tensor,
    state: Tensor,
    batch: Batch,
    chained: bool = False,
) -> Tensor:
    return _run(Scan(query, key, value, steps, None, decay, 1.0, skip, state), batch, chained)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    steps: Tensor,
    strengths: Tensor,
    decay: Decay,
    strongest: float,
    state: Tensor,
    batch: Batch,
    chained: bool = False,
) -> Tensor:
    scan = Scan(query, key, value, steps, strengths, decay, strongest, None, state)
    return _run(scan, batch, chained)


def _run(scan: Scan, batch: Batch, chained: bool) -> Tensor:
    output = scan.value.new_empty(scan.value.shape)
    # Tensor cores would round float32.
    in_blocks = output.element_size() == 2 and scan.state.shape[3] <= WIDEST_BLOCK_KEY
    if in_blocks and batch.shape.chunks and not 0 < batch.shape.longest <= SHORT_ROW:
        scan_blocks(scan, batch, SHORT_ROW, output)
    scan_tokens(scan, batch, SHORT_ROW if in_blocks else ANY_LENGTH.value, output, chained)
    return output
