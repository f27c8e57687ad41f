"""The ring in a GPU's memory. Its stages come from pinned host memory, on a stream of their own."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kvpass.runtime.streaming.ring import Ring
from kvpass.runtime.streaming.stage import Stage
from kvpass.system.sizes import free_memory

_SHARE_OF_HOST_MEMORY = 0.75


class DeviceRing(Ring):
    """Stages that the host has no room for come from the disk each time, through one pinned buffer."""

    def __init__(self, stages: Sequence[Stage], buffers: int, device: torch.device) -> None:
        super().__init__(stages, buffers, device)
        self._api: Any = torch.get_device_module(device)
        self._side = self._api.Stream(device)
        self._staging = self._pinned(max((stage.size for stage in stages), default=0))
        self._on_host: list[Tensor] = []
        with suppress(RuntimeError):  # the system will pin no more
            room = _SHARE_OF_HOST_MEMORY * free_memory(torch.device("cpu"))
            for stage in stages:
                # torch rounds pinned memory up to a power of two.
                if (room := room - (1 << (stage.size - 1).bit_length())) < 0:
                    break
                self._read(stage, memory := self._pinned(stage.size))
                self._on_host.append(memory)

    def _queue_fill(self, stage: int) -> Future[None]:
        # Kernels that read the buffer's last stage may still be waiting for their turn.
        launched = self._api.current_stream(self._device).record_event()
        # All in one queue, as they share the pinned buffer.
        return self._queues[0].submit(self._copy, stage, launched)

    def _copy(self, stage: int, launched: Any) -> None:
        size = self._stages[stage].size
        if stage < len(self._on_host):
            source = self._on_host[stage]
        else:
            self._read(self._stages[stage], source := self._staging[:size])
        self._side.wait_event(launched)
        with self._api.stream(self._side):
            self.buffer_of(stage)[:size].copy_(source, non_blocking=True)
        self._side.synchronize()

    def _new_buffer(self, size: int) -> Tensor:
        # The ring's own thread writes to it, and is not in inference mode.
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _pinned(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type != "cpu")
