"""Arrays on the host or on a GPU: our own, which are counted, and those of other libraries."""

from caspar.arrays.exchange import Kind, as_stream, filled_on, gpu_of, imported, library_of, on_host
from caspar.arrays.memory import DeviceMemory, Memory, OutOfMemory, Tally

__all__ = [
    "DeviceMemory",
    "Kind",
    "Memory",
    "OutOfMemory",
    "Tally",
    "as_stream",
    "filled_on",
    "gpu_of",
    "imported",
    "library_of",
    "on_host",
]
