"""Uploads from memory that is shared with a grammar process."""

import gc
import logging

import pytest
import torch

from headrace.config.engine import EngineConfig
from headrace.engine.grammar.process import SharedMasks
from headrace.platforms.gpu.platform import GpuPlatform

pytestmark = pytest.mark.gpu


def platform():
    return GpuPlatform(EngineConfig(model="unused", kernels="reference"))


def test_pinned_masks_are_read_where_they_lie_until_the_platform_goes():
    gpu, masks = platform(), SharedMasks(1000, 8).rows
    gpu.pin(masks)
    gpu.upload(masks[:3])
    torch.cuda._sleep(200_000_000)  # so that the copy is still queued when they change
    sent = gpu.upload(masks[:3])
    masks[1] = 7
    assert sent[:, 0].tolist() == [0xFF, 7, 0]
    del gpu
    gc.collect()
    assert not torch.from_numpy(masks).is_pinned()


def test_masks_that_cannot_be_pinned_are_copied(caplog):
    first, second, masks = platform(), platform(), SharedMasks(1000, 8).rows
    first.pin(masks)
    with caplog.at_level(logging.INFO, "headrace"):
        second.pin(masks)
    assert "could not be pinned" in caplog.text
    assert (second.upload(masks[:2]) // 2)[:, 0].tolist() == [0x7F, 0]
