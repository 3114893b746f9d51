"""Linear operators and their measurements."""

from jaxsure.reconstruction.operators.interface import (
    HIGHEST,
    Blockwise,
    Dense,
    LinearFunction,
    Operator,
    RealParts,
    adjoint_error,
    apply_batched,
    check_operator_input,
    split_planes,
    stack_real_imaginary,
)

__all__ = [
    "HIGHEST",
    "Blockwise",
    "Dense",
    "LinearFunction",
    "Operator",
    "RealParts",
    "adjoint_error",
    "apply_batched",
    "check_operator_input",
    "split_planes",
    "stack_real_imaginary",
]
