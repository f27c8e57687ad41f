import torch


class StreamOrder:
    """A GPU runs its streams side by side, so callers that take turns on the host may still overlap there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def take_turn(self) -> None:
        """What this thread queues from now on runs after all that earlier turns queued."""
        if self._latest is not None:
            self._latest = self._follow(self._latest)

    def catch_up(self) -> None:
        """The same, for a thread that only reads what earlier turns wrote."""
        if self._latest is not None:
            self._follow(self._latest)

    def _follow(self, latest: torch.cuda.Stream) -> torch.cuda.Stream:
        if (current := torch.cuda.current_stream(self._device)) != latest:
            current.wait_stream(latest)
        return current
