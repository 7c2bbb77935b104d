"""Turning plans into launches on a device. Importing this package loads no Triton."""

from __future__ import annotations

compiled_kernels: set[object] = set()


class CompileFailure(Exception):
    """The device's compiler refused a kernel. Nothing has been launched."""


def compiled_variants() -> int:
    """How many distinct kernels this process has compiled or loaded."""
    return len(compiled_kernels)
