"""Compiling where Triton's cache folder cannot be written, as in a read-only container."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import TypeVar

from gems_core._compat import triton_compile
from gems_core.interrupts import raise_if_interrupt
from gems_core.variables import with_variable

Result = TypeVar("Result")


def with_writable_cache(compile_kernel: Callable[[], Result]) -> Result:
    """Use the usual folder, which may be read-only and hold the kernel already, or else a temporary one."""
    try:
        return compile_kernel()
    except OSError as error:
        raise_if_interrupt(error)
        with triton_compile.lock, tempfile.TemporaryDirectory(prefix="gems-") as folder:
            with with_variable("TRITON_CACHE_DIR", folder):
                return compile_kernel()
