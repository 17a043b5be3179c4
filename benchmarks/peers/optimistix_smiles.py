"""Unbounded smile fits by Optimistix's Levenberg-Marquardt, under `jit` and `vmap`, in float64."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx

from examples.smile_fitting import START, smile

jax.config.update("jax_enable_x64", True)

LINEAR_SOLVERS = {"Cholesky": lx.Normal(lx.Cholesky()), "QR": lx.QR()}


def placed(quotes, gpu):
    return jax.device_put(quotes, jax.devices("gpu" if gpu else "cpu")[0]).block_until_ready()


def fitter(quotes, linear_solver, tolerance, steps):
    """A compiled function from all quotes to all shapes. Under `vmap` every member takes the slowest one's steps."""
    method = optx.LevenbergMarquardt(tolerance, tolerance, linear_solver=LINEAR_SOLVERS[linear_solver])

    def fit(row):
        return optx.least_squares(
            lambda shape, row: smile(shape, jnp.sqrt) - row,
            method,
            jnp.asarray(START),
            row,
            max_steps=steps,
            throw=False,
        ).value

    compiled = jax.jit(jax.vmap(fit)).lower(quotes).compile()
    return lambda: compiled(quotes).block_until_ready()
