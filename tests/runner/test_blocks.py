"""Pages go to host memory and back to other places, and nothing else is touched."""

import pytest
import torch

from headrace.config.engine import EngineConfig
from headrace.plugin.assembly import assemble
from headrace.protocol.cache import PagedKV
from headrace.protocol.transfer import Format, Move
from headrace.runner import blocks
from headrace.runner.blocks import Blocks
from headrace.runner.layout import Layout
from tests.runner.test_layout import Stack, stack

SIZE = 4
MODELS = {
    "plain": lambda: stack(0, 5),
    "two layers to a column": lambda: stack(5, 4, PagedKV(1, 8)),
    "odd sizes": lambda: Stack(PagedKV(1, 3, value_head_dim=2), PagedKV(1, 5)),
    "latent": lambda: Stack(*[PagedKV(1, 12, value_head_dim=8, latent=True)] * 3),
}


@pytest.mark.parametrize(
    ("device", "pool_bytes"),
    [("cpu", 100_000), pytest.param("gpu", 4_400_000_000, marks=pytest.mark.gpu)],  # past 32 bits
)
@pytest.mark.parametrize("name", MODELS)
@torch.inference_mode()
def test_pages_make_the_round_trip(monkeypatch, name, device, pool_bytes):
    platform = assemble(EngineConfig(model="none", device=device))[1]
    layout = Layout(MODELS[name](), 1000)
    width = SIZE * layout.elements_per_token
    pages, groups = pool_bytes // width, len(layout.groups)
    monkeypatch.setattr(blocks, "RUN_BYTES", 20 * width)
    layout.allocate(pages, SIZE, torch.uint8, platform.device)
    mover = Blocks(platform, Format(width, 0, "", "", 0, False))
    mover.attach(layout.layers, layout.strides, [])
    for layer in layout.layers:
        for half in layer.cache:
            half[-100 * layout.strides[layer.group] :].random_()

    def entries(group, page):
        own = [layer for layer in layout.layers if layer.group == group]
        halves = (half[page * layout.strides[group]] for layer in own for half in layer.cache)
        return torch.cat([half.flatten() for half in halves]).tolist()

    rows = [*range(10, 35), 7, 3, 4, 0, 39]
    out = [Move(i * groups // len(rows), pages - 1 - 3 * i, row) for i, row in enumerate(rows)]
    before = [[entries(kind, place - step) for step in (0, 2)] for kind, place, _ in out]
    host = platform.host_memory(40 * width)
    mover.read(out, host.view(40, width))
    mover.write([move._replace(place=move.place - 1) for move in out], host.view(40, width))
    for (kind, place, _), (page, other) in zip(out, before, strict=True):
        assert [entries(kind, place - step) for step in range(3)] == [page, page, other]
