"""Takes a third off the time of kernels in Triton's interpreter."""

import triton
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
