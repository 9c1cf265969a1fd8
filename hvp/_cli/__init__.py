"""The `hvp` command."""

from hvp._cli.command import main

__all__ = ["main"]
