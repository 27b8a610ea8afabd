"""Users' JAX functions in float64, compiled once for all data of one shape.

A function is traced afresh on every call, so a changed global or closure is never missed. Its
arrays and numbers are then lifted out, and what is left is the key to the compiled code.
"""

import gc
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core


@dataclass(frozen=True)
class Program:
    """A traced function of (x, constants). Programs with the same `code` share compiled code."""

    code: str
    outputs: Any
    flat: Callable[..., Any] = field(compare=False)

    def __call__(self, x: Any, constants: list[Any]) -> Any:
        return jax.tree.unflatten(self.outputs, self.flat(*constants, *jax.tree.leaves(x)))


@dataclass(frozen=True)
class Staged:
    """A function of one argument, as a program and its constants."""

    program: Program
    constants: list[Any]
    shapes: Any  # of its results

    def map(self, xs: Any) -> Any:
        """The function at each entry along the first axis of `xs`, in NumPy arrays."""
        with jax.enable_x64(True):
            return jax.device_get(_map(self.program, xs, self.constants))


@partial(jax.jit, static_argnums=0)
def _map(program: Program, xs: Any, constants: list[Any]) -> Any:
    return jax.lax.map(lambda x: program(x, constants), xs)


def stage(function: Callable[[Any], Any], xs: Any) -> Staged:
    """Trace `function` for arguments shaped like one entry along the first axis of `xs`.

    JAX remembers the precision that it gave a NumPy array for as long as a trace holds it, and
    fails when the array next comes in another. So the result holds only copies of the arrays, and
    float32 traces that are in the way are dropped.
    """
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    with jax.enable_x64(True):
        try:
            return _staged(function, example)
        except (TypeError, ValueError) as error:
            if not re.search(r"(f|i|float|int)32", str(error)):
                raise
        jax.clear_caches()
        gc.collect()
        return _staged(function, example)


def _staged(function: Callable[[Any], Any], example: Any) -> Staged:
    errors = []

    def guarded(x: Any) -> Any:
        try:
            return function(x)
        except Exception as error:  # a trace that an error passes through holds its arrays for good
            errors.append(error)

    traced, shapes = jax.make_jaxpr(guarded, return_shape=True)(example)
    if errors:
        del traced
        raise errors.pop()
    jaxpr, names = traced.jaxpr, list(traced.jaxpr.constvars)
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in traced.consts]

    def lifted(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or np.asarray(atom.val).dtype.kind not in "fi":
            return atom
        names.append(core.Var(atom.aval))
        constants.append(np.array(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return names[-1]

    steps = [step.replace(invars=[lifted(atom) for atom in step.invars]) for step in jaxpr.eqns]
    unnamed = jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr([], names + jaxpr.invars, jaxpr.outvars, steps, jaxpr.effects, unnamed)
    flat = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))
    code = jax.jit(flat, keep_unused=True).lower(*constants, *jax.tree.leaves(example)).as_text()
    return Staged(Program(code, jax.tree.structure(shapes), flat), constants, shapes)
