"""A user's function, compiled in order to be measured."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xlaops._core.errors import InvalidArgumentError
from xlaops._core.placement import is_staging
from xlaops._tools.explaining import as_program
from xlaops._tools.snapshot import Snapshot


class Runner:
    """Calls `fn(*args)` under `jit`. A `with` block on its `state` restores the Variables that it writes."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], tool: str) -> None:
        program, arrays = as_program(fn, args)
        if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in arrays) or is_staging():
            raise InvalidArgumentError(
                f"args must hold real arrays, because fn is run. Call {tool} outside jit, on typical inputs."
            )
        self._arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]
        self._jitted = jax.jit(program)
        self.state = Snapshot([*self._jitted.trace(*self._arrays).jaxpr.consts, *arrays])

    def __call__(self) -> Any:
        result = jax.block_until_ready(self._jitted(*self._arrays))
        self.state.wait()
        return result

    def compiled_text(self) -> str:
        """Returns the program as XLA runs it."""
        return self._jitted.lower(*self._arrays).compile().as_text() or ""
