"""Host memory that a device can copy from while the host does something else."""

import torch
from torch import Tensor


class StagingBuffer:
    """One thread sends from it, and another may wait to fill it again."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._sent = torch.cuda.Event() if device.type == "cuda" else None
        self._bytes = torch.empty(
            size, dtype=torch.uint8, device="cpu", pin_memory=self._sent is not None
        )
        self._view = self._bytes.numpy().data

    def writable(self) -> memoryview:
        """Waits until the device has taken what was last sent."""
        if self._sent is not None:
            with torch.cuda.device(self._device):  # a new thread starts out on device 0
                self._sent.synchronize()
        return self._view

    def send(self, into: Tensor) -> None:
        """Queue a copy of as many bytes as `into` holds."""
        into.copy_(self._bytes[: len(into)], non_blocking=self._sent is not None)
        if self._sent is not None:
            self._sent.record(torch.cuda.current_stream(self._device))
