"""Arrays on the host or on a GPU: our own, which are counted, and those of other libraries."""

from caspar.arrays.conversion import as_floats, as_numpy, unwrapped
from caspar.arrays.exchange import Kind, as_stream, gpu_of, imported, library_of, on_host, placed_on
from caspar.arrays.memory import GRAIN, DeviceMemory, Memory, Tally, pieces

__all__ = [
    "GRAIN",
    "DeviceMemory",
    "Kind",
    "Memory",
    "Tally",
    "as_floats",
    "as_numpy",
    "as_stream",
    "gpu_of",
    "imported",
    "library_of",
    "on_host",
    "pieces",
    "placed_on",
    "unwrapped",
]
