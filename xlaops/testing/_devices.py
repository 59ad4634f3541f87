"""Whether this process has a GPU."""

import jax


def gpu_device_name() -> str:
    """Returns the name of the first GPU of any vendor, such as `"/device:GPU:0"`, or `""` if there is none.

    Returns:
        The name, or an empty string.

    Examples:
        >>> import xlaops.testing
        >>> xlaops.testing.gpu_device_name() in ("", "/device:GPU:0")
        True
    """
    try:
        gpus = jax.local_devices(backend="gpu")
    except RuntimeError:  # JAX's way to say that no such backend is installed.
        return ""
    return "/device:GPU:0" if gpus else ""


def is_gpu_available() -> bool:
    """Returns whether JAX can use a GPU in this process.

    Returns:
        True if there is one.

    Examples:
        >>> import xlaops.testing
        >>> xlaops.testing.is_gpu_available() == bool(xlaops.testing.gpu_device_name())
        True
    """
    return bool(gpu_device_name())
