"""Lets a kernel start while the one before it is still running, on chips that can.

A chained kernel must call `await_inputs` before it writes anything, and before it reads anything
that the step computes. Where CHAINED is false, these compile to nothing.
"""

import triton
import triton.language as tl


def chain(chained: bool) -> dict[str, bool]:
    """The launch options of a kernel that takes CHAINED."""
    return {"CHAINED": True, "launch_pdl": True} if chained else {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, then wait until every earlier one has finished."""
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def await_inputs_as_fence(CHAINED: tl.constexpr) -> None:
    """The other way round, so that the next kernel may at once read what earlier ones wrote."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
