"""One solve through each kind of generated code, for a sanitizer to watch. Sizes leave lanes and blocks part full.

    python tests/helpers/sanitized.py cpu|cuda [NAME ...]

`test_sanitizers` runs it under AddressSanitizer and UBSan, and under compute-sanitizer.
"""

import re
import sys

import numpy as np

import caspar as cp
from caspar.backends.cuda.memory import DeviceMemory
from caspar.backends.memory import Memory
from caspar.formats.bal import synthetic

rng = np.random.default_rng(0)


def schur(target):
    synthetic.CAMERAS, synthetic.POINTS = 7, 77
    assert synthetic.scene().problem.solve(target=target, dtype="float32", max_iter=3).nit == 3


def interior_point(target):
    """Sparse LDLᵀ with a cone, elementary functions, and then a batch."""
    x, goal = cp.Symbol("x", 43, lower=-1), cp.Parameter("goal", value=0.3)
    steps = x[1:] - cp.sin(x[:-1]) <= goal
    solver = cp.Problem(cp.Sum(cp.exp(-x) + cp.tanh(x) ** 2), [steps, cp.norm(x[:3]) <= 1]).compile(target=target)
    assert solver.solve().success and solver.solve_batch(params={goal: [0.1, 0.2, 0.4]}).success.all()


def dense(target):
    x, t = cp.Symbol("x", value=[1.0, 1, 1]), np.linspace(1, 2, 37)
    assert cp.Problem(cp.least_squares(x[0] * cp.log(x[1] + t) + x[2] - np.log(2 + t))).solve(target=target).success


def grid(target):
    u, image = cp.Symbol("u", (19, 23)), rng.normal(size=(19, 23))
    cost = sum(map(cp.least_squares, (u - image, u[1:] - u[:-1], u[:, 1:] - u[:, :-1])))
    assert cp.Problem(cost).solve(target=target, options={"linear_solver": "pcg"}, max_iter=2).nit


def descent(target):
    x = cp.Symbol("x", 11, upper=0.5)
    assert cp.Problem(cp.Sum(cp.cosh(x - rng.normal(size=11)))).solve(target=target, method="lbfgs").success


def planted(target):
    """A read past the end, which shows that the sanitizer is awake."""
    source = "double table[2] = {1, 2}; double past(double x) { return table[(int)x]; }"
    cp.function([x := cp.Symbol("x")], cp.CustomKernel("past", source)(x), target=target)(2.0)


def without_graphs(target):
    """The tools crash on conditional nodes. So the host launches the same kernels, and reads their signals."""
    import cupy

    from caspar.backends.cuda import graph, source
    from caspar.backends.cuda.launch_tree import ConditionalNode

    def launch(self, nodes, signals, space):
        device = self.device
        for node in nodes:
            if isinstance(node, ConditionalNode):
                while signals[node.handle]:
                    launch(self, node.body, signals, space)
                    if node.once:
                        break
            else:
                kernel = self._kernel_node(node, signals.data.ptr + 4 * np.arange(len(signals)), space)
                shape = kernel.gridDimX, 1, 1, kernel.blockDimX, 1, 1, 0
                graph.ok(device.cu.cuLaunchKernel(kernel.func, *shape, device.stream.ptr, kernel.kernelParams, 0))
                device.stream.synchronize()

    def start(self, module, space):
        self.module, self.device, self.tree, self._nodes = module, module.device, module.code.tree, {}
        self.scratch = cupy.zeros(self.tree.scratch_length(space.size, self.device.block))
        self.run = lambda: (
            graph.ok(self.device.cu.cuCtxSetCurrent(self.device.context)),
            launch(self, self.tree.nodes, cupy.zeros(self.tree.handles + 1, np.uint32), space),
        )

    source_of, graph._Graph.__init__ = source.source_of, start
    source.source_of = lambda *given: re.sub(
        r"cudaGraphSetConditional\((signal\d+),", r"(*(int *)\1 =", source_of(*given)
    )


if __name__ == "__main__":
    DeviceMemory.all_zeros = Memory.all_zeros  # so that each buffer has ends of its own
    target, *names = sys.argv[1:]
    for name in names or ("schur", "interior_point", "dense", "grid", "descent"):
        globals()[name](target)
