"""Whatever is read ahead, a read gives the bytes that safetensors does."""

import os
import random

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import StartupError
from headrace.models import checkpoint, reading
from headrace.models.checkpoint import Checkpoint

LAYERS, PARTS = 6, {"a": (40, 24), "b": (7,), "c": (3, 16, 8), "d": (0, 4), "e": ()}
INDICES = [(), (slice(1, 3),), (slice(None), slice(2, 4)), (slice(2, 3), slice(1, 3))]


@pytest.fixture(params=["staged", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(reading, "PIECE", 128)
    monkeypatch.setattr(reading, "BUFFERS", 3)
    if request.param == "staged":
        monkeypatch.setattr(checkpoint, "reader_for", reading.Reader)
    return torch.device("cuda" if request.param == "gpu" else "cpu")


@pytest.fixture
def paths(tmp_path):
    torch.manual_seed(0)
    for layer in range(LAYERS):
        tensors = {f"layers.{layer}.{name}": torch.randn(shape) for name, shape in PARTS.items()}
        save_file(tensors, tmp_path / f"{layer}.safetensors", {"format": "pt"})
    return sorted(tmp_path.iterdir())


@pytest.fixture
def stored(paths):
    return {name: tensor.clone() for path in paths for name, tensor in load_file(path).items()}


@pytest.fixture
def pieces(monkeypatch):
    """All that has been read from files."""
    seen, read_into = [], reading.Extent.read_into
    monkeypatch.setattr(
        reading.Extent, "read_into", lambda self, into: (seen.append(self), read_into(self, into))
    )
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_any_parts(paths, stored, device, seed):
    source, descriptors = random.Random(seed), psutil.Process().num_fds()
    files = Checkpoint(paths, torch.float32, device, progress=False)
    names = [name for name in stored for _ in range(source.choice([0, 1, 1, 1, 2]))]
    for _ in range(3 * seed):
        names.insert(source.randrange(len(names)), names.pop(source.randrange(len(names))))
    found = []
    for name in names:
        index = source.choice(INDICES[: 1 + seed])[: stored[name].ndim]
        found.append((files.read(name, tuple(stored[name].shape), index), stored[name][index]))
    assert files.unread == stored.keys() - names
    files.close()
    assert all(ours.cpu().equal(theirs) for ours, theirs in found)
    assert device.type != "cpu" or psutil.Process().num_fds() <= descriptors


def test_a_rank_reads_its_own_rows_once(paths, device, pieces):
    files = Checkpoint(paths, torch.float32, device, progress=False)
    for layer in range(LAYERS):
        files.read(f"layers.{layer}.a", PARTS["a"], (slice(10, 20),))
    files.close()
    assert sum(piece.size for piece in pieces) == LAYERS * 10 * 24 * 4


@pytest.mark.parametrize("device", ["staged"], indirect=True)
def test_the_next_layer_is_read_ahead_as_far_as_the_buffers_go(paths, device, pieces):
    files = Checkpoint(paths, torch.float32, device, progress=False)
    files.read_stored("layers.0.a")
    files._reader._threads.shutdown()
    assert len([piece for piece in pieces if piece.file != pieces[0].file]) == reading.BUFFERS
    files.close()


def test_views_are_read_from_the_file_and_other_tensors_are_copied(paths, stored, device, pieces):
    files = Checkpoint(paths[:1], torch.float32, device, progress=False)
    view, expected = files.views()["layers.0.a"], stored["layers.0.a"]
    for change in (lambda x: x[:2], torch.t, torch.neg):
        assert files.bring(change(view)).cpu().equal(change(expected))
    assert not pieces
    assert files.bring(view.view(24, 40)).cpu().equal(expected.view(24, 40))
    assert sum(piece.size for piece in pieces) == expected.nbytes
    files.close()


def test_a_file_that_is_cut_short_meanwhile_is_an_error(paths, device):
    files = Checkpoint(paths, torch.float32, device, progress=False)
    os.truncate(paths[0], 1000)
    with pytest.raises(StartupError, match=r"layers\.0\.a cannot be read \(the file has become"):
        files.read_stored("layers.0.a")
    files.close()
