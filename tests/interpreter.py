"""Makes Triton's interpreter a third faster, has it check bounds, and orders its sums."""

import numpy as np
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def patch_language_once_a_launch():
    """Triton swaps in the interpreter's `tl` at every call of a device function, to no effect
    after the first from each module. Only a launch's own swap, which is its first, is undone."""
    if not triton.__version__.startswith("3.6."):  # these are its private names
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def check_every_access():
    """A load or store outside the launch's own tensors fails, as under compute-sanitizer."""
    if not triton.__version__.startswith("3.6."):
        return
    builder, spans = interpreter.InterpreterBuilder, []
    gather = interpreter.GridExecutor._init_args_hst

    def note_spans(self, *args):
        given = gather(self, *args)
        storages = (leaf.untyped_storage() for leaf in tree_leaves(given) if torch.is_tensor(leaf))
        bounds = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}
        spans[:] = np.array(sorted({(0, 0), *bounds}), dtype=np.uint64).T
        return given

    def checked(name, pointers_at, mask_at):
        access = getattr(builder, name)

        def check(self, *args):
            pointers, (starts, ends) = args[pointers_at], spans
            touched = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape) != 0]
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            if (touched + size > ends[starts.searchsorted(touched, "right") - 1]).any():
                raise IndexError(f"{name} of {size} bytes lies outside every tensor")
            return access(self, *args)

        setattr(builder, name, check)

    interpreter.GridExecutor._init_args_hst = note_spans
    checked("create_masked_load", 0, 1)
    checked("create_masked_store", 0, 2)
    checked("create_atomic_rmw", 1, 3)


def sum_every_row_alike(monkeypatch):
    """`tl.dot` is NumPy's BLAS, which with AVX2 sums a row in an order that depends on its place.
    A GPU does not, and neither does `einsum`."""

    def dot(self, left, right, sums, *precision):
        operands = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (left, right))
        products = np.einsum("...ik,...kj->...ij", *operands)
        return interpreter.TensorHandle(products + sums.data, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
