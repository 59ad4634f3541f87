"""The exception types."""


class OpError(Exception):
    """The base of every error that an op raises.

    Attributes:
        message: What went wrong and the likely cure.
        op: The public function that was called, if known.

    Examples:
        >>> import xlaops
        >>> try:
        ...     xlaops.gather([1, 2], 5)
        ... except xlaops.errors.OpError as error:
        ...     print(error.op)
        gather
    """

    def __init__(self, message: str, op: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.op = op

    def __str__(self) -> str:
        return f"{self.op}: {self.message}" if self.op else self.message


class InvalidArgumentError(OpError, ValueError):
    """An argument has a wrong shape, dtype or value."""


class UnimplementedError(OpError, NotImplementedError):
    """The arguments make sense, but the op or JAX cannot do what they ask."""
