"""Members in the lanes of a register do what each would do alone, however their paths part."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from caspar.backends.batch import Ports
from caspar.backends.cpu import Cpu
from caspar.backends.numpy import Interpreter
from caspar.backends.workspace import Workspace
from caspar.execution.data import Data
from caspar.ir.program.language import Buffer, Local, Procedure, Var, as_long_as, loop, parallel, serial, when
from caspar.ir.scalar.node import BOOL, F64, INT, cast, make


def results(device, stage, starts):
    """Each member starts with a row in `x`, and leaves `y`."""
    with device.program() as program:
        x, y = Buffer("x", F64, starts.shape[1]), Buffer("y", F64, 12)
        stage(x, y)
    space = Workspace(code := device.compile(program), device.memory(), Data({}).size)
    space.link(module := device.load(code))
    ends = np.empty((len(starts), 12))
    module.bind_batch(space, Ports((x,), ((y, 12),))).run(len(starts), [starts], [ends])
    return ends


def parting(x, y):
    step, total, table = Var(INT), Var(), Buffer("table", INT, 8)

    def add_row():  # its indices follow a variable on which members differ
        with parallel(3) as i:
            y[step + i] += x[i]
            total.add(make("atan", x[i]))

    row = Procedure(add_row)
    step.set(cast(x[0], INT))
    with loop(lambda: step < 6):
        with when(x[1] > step):
            row()
        step.set(step + 1)
    with parallel(8) as i:
        table[i] = (i + cast(x[2], INT)) % 8
    with parallel(1):
        gathered, halved, going = Local(F64), Local(F64, x[3]), Local(BOOL, x[3] > 1)
        with serial(cast(x[0], INT), table[0]) as k:
            gathered.set(gathered + x[table[k]])
        with as_long_as(going):
            halved.set(halved / 2)
            going.set(halved > 1)
        y[8], y[9], y[table[1]] = gathered, halved, -1.0
    y[10], y[11] = total, make("hypot", x[4] * make("exp", 100 * x[5] - 400), x[6] * make("exp", 100 * x[5] - 400))


def test_lanes_follow_their_own_branches_loops_and_indices():
    starts, device = np.random.default_rng(0).uniform(0, 8, (61, 8)), Cpu(2).for_batches(0, True)
    ends = results(device, parting, starts)
    assert device.abreast > 1
    assert_allclose(ends, results(Interpreter(), parting, starts), rtol=1e-12)
    assert_array_equal(results(device, parting, starts[::-1].copy()), ends[::-1])
