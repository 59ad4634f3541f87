"""The exceptions that xlaops raises."""

from xlaops._core.errors import InvalidArgumentError, OpError, UnimplementedError

__all__ = ["InvalidArgumentError", "OpError", "UnimplementedError"]
