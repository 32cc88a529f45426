"""Copies to a card that run beside its kernels."""

from collections.abc import Iterable

import torch


class UploadStream:
    """Its methods take the quickest of torch's ways, since a job in small tiles is bound by the host."""

    def __init__(self, device: torch.device) -> None:
        self._own, self.computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._index = self._own.device_index
        # Work that is still queued may have had the memory that the copies will write.
        self._own.wait_stream(self.computing)

    def copy(
        self,
        targets_and_sources: Iterable[tuple[torch.Tensor, torch.Tensor]],
        arrived: torch.cuda.Event,
        after: torch.cuda.Event | None = None,
    ) -> None:
        """Kernels that are queued from now on wait for these copies. `arrived` is recorded behind them."""
        with torch.cuda.device(self._index):
            self.computing = torch.cuda.current_stream(self._index)
            if after is not None:
                self._own.wait_event(after)
            torch.cuda.set_stream(self._own)
            try:
                for target, source in targets_and_sources:
                    target.copy_(source, non_blocking=True)
            finally:
                torch.cuda.set_stream(self.computing)
                arrived.record(self._own)
                self.computing.wait_event(arrived)
