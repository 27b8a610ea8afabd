"""Users' JAX functions, compiled in float64.

Nothing is kept from one call to the next. A model may close over data, callbacks or custom
derivatives, and no key could show that any of those had changed.
"""

import gc
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

# This code runs a few times, so optimising it would cost more than it saves.
UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}


def compiled_by_row(
    function: Callable[..., Any],
    rows: Any,
    *shared: Any,
    side_by_side: bool = False,
    optimised: bool = False,
) -> Callable[..., Any]:
    """`function(row, *shared)` along the first axis of arrays shaped like `rows`, in NumPy arrays.

    Taking the rows `side_by_side` is quicker, but holds the work on all of them in memory at once.
    """
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)

    def build() -> jax.stages.Compiled:
        traced = _traced(function, (row, *shared))

        def mapped(rows: Any, *shared: Any) -> Any:
            if side_by_side:
                return jax.vmap(lambda row: traced(row, *shared))(rows)
            return jax.lax.map(lambda row: traced(row, *shared), rows)

        return jax.jit(mapped).lower(rows, *shared).compile({} if optimised else UNOPTIMISED)

    executable = in_float64(build)

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, executable(*arguments))

    return call


def result_shapes(function: Callable[..., Any], *examples: Any) -> Any:
    """The shapes and types of `function`'s results, found without computing them."""
    return in_float64(lambda: _traced(function, examples).out_info)


def in_float64[T](work: Callable[[], T]) -> T:
    """The result of `work`, with any float32 traces that are in its way dropped.

    JAX remembers the precision that it gave a NumPy array for as long as a trace holds it, and
    fails when the array next comes in another.
    """
    with jax.enable_x64(True):
        try:
            return work()
        except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
            if not re.search(r"(f|i|float|int)32", str(error)):
                raise
        jax.clear_caches()
        gc.collect()
        return work()


def _traced(function: Callable[..., Any], examples: tuple[Any, ...]) -> jax.stages.Traced:
    errors = []

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # a trace that an error passes through holds its arrays for good
            errors.append(error)

    traced = jax.jit(guarded).trace(*examples)
    if errors:
        del traced
        raise errors.pop()
    return traced
