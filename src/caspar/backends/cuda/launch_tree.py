"""What a program launches on a GPU, as data. Python builds its graph from this, and so does an exported solver."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from caspar.backends.code import Word
from caspar.ir.program.statements import Routine

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer
    from caspar.ir.scalar.node import Node

WARP, BLOCK = 32, 128
#: One block adds up the partial results of all, so kernels that have an epilogue keep their grid small.
MOST_REDUCING_BLOCKS = 4096


class KernelSignature(NamedTuple):
    """A kernel takes its buffers, its `numbers`, the scratch's partial results and ticket, and then its handles."""

    #: It is `kernel{number}` in this unit's binary.
    unit: int
    number: int
    buffers: list[Buffer]
    sizes: list[Node]
    #: The items of its loop, if it has one, and the threads for each.
    items: Node | None
    threads: int
    has_epilogue: bool
    #: How many partial results each block leaves.
    totals: int

    def numbers(self, size: Callable[[Node], int]) -> list[int]:
        return [*map(size, self.sizes), 0 if self.items is None else size(self.items)]

    def shape(self, size: Callable[[Node], int], block: int) -> tuple[int, int]:
        """The blocks in its grid, and the threads in each."""
        if self.items is None:
            return 1, 1
        blocks = -(-size(self.items) * self.threads // block)
        return min(max(blocks, 1), MOST_REDUCING_BLOCKS if self.has_epilogue else 2**31 - 1), block


class KernelNode(NamedTuple):
    kernel: int
    #: Those of the conditional nodes that it steers.
    handles: list[int]


class ConditionalNode(NamedTuple):
    """A WHILE node, or with `once` an IF node."""

    handle: int
    once: bool
    body: list[GraphNode]


GraphNode = KernelNode | ConditionalNode | Routine


class LaunchTree(NamedTuple):
    """Calls are expanded, so a kernel may have many nodes. Kernels and handles go by their numbers."""

    kernels: list[KernelSignature]
    nodes: list[GraphNode]
    handles: int

    def scratch_length(self, size: Callable[[Node], int], block: int) -> int:
        """In float64: the ticket, then the partial results."""
        return 1 + max((kernel.totals * kernel.shape(size, block)[0] for kernel in self.kernels), default=0)

    def flattened(
        self, places: Mapping[Buffer, int], size: Callable[[Node], int], block: int, scratch: int
    ) -> tuple[list[list[int]], list[tuple[int, int]]]:
        """For a program with no Python: steps, and the words of their arguments. `scratch` is a place too.

        A step is (LAUNCH, kernel, grid, block, first word, words), or (ONCE or REPEAT, 0, 0, 0, handle, inner steps).
        """
        steps, words = list[list[int]](), list[tuple[int, int]]()

        def add(nodes: Sequence[GraphNode]) -> None:
            for node in nodes:
                if isinstance(node, ConditionalNode):
                    at = len(steps)
                    steps.append([Word.ONCE if node.once else Word.REPEAT, 0, 0, 0, node.handle])
                    add(node.body)
                    steps[at].append(len(steps) - at - 1)
                    continue
                assert isinstance(node, KernelNode), "such a program calls no library"
                kernel, first = self.kernels[node.kernel], len(words)
                words.extend((Word.ADDRESS, places[buffer]) for buffer in kernel.buffers)
                words.extend((Word.NUMBER, number) for number in kernel.numbers(size))
                words.extend((Word.ADDRESS, scratch + offset) for offset in (8, 0))
                words.extend((Word.HANDLE, handle) for handle in node.handles)
                steps.append([Word.LAUNCH, node.kernel, *kernel.shape(size, block), first, len(words) - first])

        add(self.nodes)
        return steps, words
