"""A progress bar that appears only once some work has taken a few seconds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tqdm import tqdm

PATIENCE = 3.0  # seconds


@dataclass
class _Watch:
    started: float
    exits: ExitStack = field(default_factory=ExitStack)
    bar: tqdm | None = None


_current: ContextVar[_Watch | None] = ContextVar("progress", default=None)


@contextmanager
def watched(enabled: bool) -> Iterator[None]:
    """Within this block, `tick` reports to one bar."""
    watch = _Watch(time.monotonic())
    token = _current.set(watch if enabled else None)
    try:
        with watch.exits:
            yield
    finally:
        _current.reset(token)


def tick(step: str) -> None:
    """Count one step of this kind."""
    watch = _current.get()
    if watch and time.monotonic() > watch.started + PATIENCE:
        if watch.bar is None:
            watch.bar = watch.exits.enter_context(tqdm(desc="Fitting", unit=" steps", leave=False))
        watch.bar.set_postfix_str(step, refresh=False)
        watch.bar.update()
