"""Settings."""

from xlaops._core.allocator import keep_freed_memory
from xlaops._core.settings import (
    disable_op_determinism,
    enable_op_determinism,
    is_op_determinism_enabled,
    op_determinism,
)

__all__ = [
    "disable_op_determinism",
    "enable_op_determinism",
    "is_op_determinism_enabled",
    "keep_freed_memory",
    "op_determinism",
]
