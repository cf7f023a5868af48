"""Keeps values in the host's memory while the device has no use for them."""

from autopar.transforms.offload.residuals import Offload, Room
from autopar.transforms.offload.state import OffloadState

__all__ = ["Offload", "OffloadState", "Room"]
