"""The `xlaops` command."""

from xlaops._cli.command import main

__all__ = ["main"]
