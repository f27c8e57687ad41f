import torch


class StreamOrder:
    """A GPU runs its streams side by side, so callers that take turns on the host may still overlap there."""

    def __init__(self, *devices: torch.device) -> None:
        self._latest = {
            device: torch.cuda.current_stream(device) for device in devices if device.type == "cuda"
        }

    def take_turn(self) -> None:
        """What this thread queues from now on runs after all that earlier turns queued."""
        for device in self._latest:
            self._latest[device] = self._follow(device)

    def catch_up(self) -> None:
        """The same, for a thread that only reads what earlier turns wrote."""
        for device in self._latest:
            self._follow(device)

    def finish_own(self) -> None:
        """Waits for what this thread has queued, which another's turn is about to read."""
        for device in self._latest:
            torch.cuda.current_stream(device).synchronize()

    def _follow(self, device: torch.device) -> torch.cuda.Stream:
        if (current := torch.cuda.current_stream(device)) != (latest := self._latest[device]):
            current.wait_stream(latest)
        return current
