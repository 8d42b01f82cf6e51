"""The `pca-xp` command."""

from pca_xp._cli.main import main

__all__ = ["main"]
