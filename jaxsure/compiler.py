"""XLA options for jaxsure's programs, set per program so that no global state changes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# On a CPU, XLA hands convolutions to YNNPACK, which differentiates small ones about 1.4 times
# more slowly than Eigen does. LLVM's higher levels take a third longer, and gain nothing here.
_CPU_OPTIONS: dict[str, str | int] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_backend_optimization_level": 1,
}


@functools.cache
def _get_compiler_options() -> dict[str, str | int]:
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda: 0).lower().compile(dict(_CPU_OPTIONS))
    except jax.errors.JaxRuntimeError:  # XLA does not promise to keep an experimental option.
        return {}
    return _CPU_OPTIONS


def jit(fn: Callable[..., object], *, skip_optimization: bool = False, **kwargs: Any) -> Any:
    """Applies `jax.jit` to a top-level program. The result cannot be called inside another jit.

    `skip_optimization` is for a program that takes far longer to compile than to run.
    """
    options = _get_compiler_options()
    if skip_optimization and options:
        options = options | {"xla_backend_optimization_level": 0}
    return jax.jit(fn, compiler_options=options, **kwargs)
