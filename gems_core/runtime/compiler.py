"""Compiling and loading each variant of a kernel once, before anything is launched."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_core._compat import triton_compile
from gems_core.interrupts import raise_if_interrupt
from gems_core.plugin import Driver, NativeKernel
from gems_core.plugin.drivers import CompileTarget
from gems_core.runtime import CompileFailure, compiled_kernels
from gems_core.runtime.cache import with_writable_cache
from gems_core.runtime.launches import Loaded, ResolvedLaunch
from gems_core.runtime.progress import waiting
from gems_core.symbolic import map_traced
from gems_core.symbolic.tape import value_of

# Such as ``///-----[ERROR][Triton][END]-----``, which may share a line with the message.
_BANNER = re.compile(r"/*-{3,}(\[\w+\])+-{3,}")

_loaded: dict[tuple[Any, ...], Loaded | str] = {}
"""By device, driver and variant: the kernel, or why the compiler refused it."""


def loader(
    steps: Sequence[Any], device: torch.device, driver: Driver | None
) -> Callable[[ResolvedLaunch], Loaded]:
    """What loads the launches among `steps` on `device`, or raises `CompileFailure`."""
    index = device.index or 0
    target = driver.target(index) if driver else None
    launches = {step.variant: step for step in steps if isinstance(step, ResolvedLaunch)}
    new = [launch for variant, launch in launches.items() if (device, driver, variant) not in _loaded]
    jobs = [(each.kernel, each.args, each.options) for each in new if each.fits_in_words]
    if target and len(jobs) > 1:
        with _showing_progress():
            triton_compile.fill_disk_cache(jobs, target)

    def load(launch: ResolvedLaunch) -> Loaded:
        key = device, driver, launch.variant
        if key not in _loaded:
            with _current(device), _showing_progress():
                try:
                    kernel: Loaded | str = with_writable_cache(lambda: _load(launch, driver, target, index))
                except Exception as error:  # Each vendor's compiler has exception types of its own.
                    kernel = _failure(launch, error)
            _loaded.setdefault(key, kernel)
        if isinstance(kernel := _loaded[key], str):
            raise CompileFailure(kernel)
        compiled_kernels.add(launch.variant)
        return kernel

    return load


def compile_to_disk(launch: ResolvedLaunch, target: CompileTarget) -> None:
    """Leave in Triton's cache what `loader` will look for there, or raise `CompileFailure`."""
    try:
        _compiled(launch, target)
    except Exception as error:
        raise CompileFailure(_failure(launch, error)) from error


def _compiled(launch: ResolvedLaunch, target: CompileTarget) -> Any:
    return triton_compile.compile_offline(launch.kernel, launch.args, launch.options, target)


def _showing_progress() -> contextlib.AbstractContextManager[None]:
    return waiting(lambda: f"compiling kernels for the first time, {len(compiled_kernels)} so far")


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.index is None:
        return contextlib.nullcontext()
    return torch.get_device_module(device).device(device.index)


def _load(launch: ResolvedLaunch, driver: Driver | None, target: CompileTarget | None, index: int) -> Loaded:
    kernel: Loaded | None = None
    if driver and target and launch.fits_in_words:
        compiled = _compiled(launch, target)
        kernel = driver.load(compiled, launch.options, index)
    if kernel is None:
        grid = map_traced(value_of, launch.launch.grid)
        kernel = triton_compile.compile_on_device(launch.kernel, grid, launch.args, launch.options)
    return kernel


def placeholder(launch: ResolvedLaunch) -> NativeKernel:
    """Stands for the launch's variant in a route that is only to be looked at."""
    variant: tuple[Any, ...] = launch.variant
    return _placeholder(variant)


@functools.cache
def _placeholder(variant: tuple[Any, ...]) -> NativeKernel:
    def refuse(grid: Sequence[int], words: Sequence[int]) -> None:
        raise CompileFailure("this route was planned without compiling")

    return NativeKernel(refuse, ())


def _failure(launch: ResolvedLaunch, error: Exception) -> str:
    """Words for a compiler's exception. One from a signal handler is raised again."""
    raise_if_interrupt(error)
    return f"{launch.kernel.__name__} failed to compile: {_cause(error)}"


def _cause(error: Exception) -> str:
    """The error's type, and its last line that has words, banners aside."""
    lines = reversed(_BANNER.sub("", str(error)).splitlines())
    telling = (line.strip() for line in lines if re.search(r"\w", line))
    return ": ".join(filter(None, (type(error).__name__, next(telling, None))))
