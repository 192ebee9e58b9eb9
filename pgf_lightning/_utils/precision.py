"""Keeping a program's faster and rougher arithmetic from reaching the filter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch autocast and TF32 off: such products would wreck the samples' moments."""
    products = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return _exact(device, products) if casts or products.fp32_precision in ("tf32", "bf16") else nullcontext()


@contextmanager
def _exact(device: torch.device, products: Any) -> Iterator[None]:
    before, products.fp32_precision = products.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        products.fp32_precision = before
