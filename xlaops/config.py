"""Settings."""

from xlaops._core.settings import (
    disable_op_determinism,
    enable_op_determinism,
    is_op_determinism_enabled,
    op_determinism,
)

__all__ = ["disable_op_determinism", "enable_op_determinism", "is_op_determinism_enabled", "op_determinism"]
