"""Turning gems on, from its variables, in a program that never mentions it.

Every ``import torch`` on the machine loads this file, so it imports nothing that Python has not.
"""

import os


def autoload() -> None:
    """The entry point in ``torch.backends``. torch calls it before its own import has finished."""
    if os.environ.get("GEMS_ENABLE", "").strip():
        from gems_core.startup.enabling import enable_after_torch

        enable_after_torch()
