import gc
import os
from importlib.util import find_spec

import pytest
import torch

from headrace.config.keys import KEY_VARIABLES

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

for name in KEY_VARIABLES:  # a developer's own key would guard the tests' open servers
    os.environ.pop(name, None)

# A file runs on one worker. These take so long that a late start would leave the others idle.
LONGEST = ("test_cross_compile.py", "test_compiled.py")


def pytest_addoption(parser):
    parser.addoption("--all-targets", action="store_true", help="cross-compile for every GPU")


def pytest_collection_finish():
    if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton"):
        from tests.interpreter import check_every_access, patch_language_once_a_launch

        patch_language_once_a_launch()
        check_every_access()
    gc.freeze()  # or each full collection would walk torch, transformers and the SDKs


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
