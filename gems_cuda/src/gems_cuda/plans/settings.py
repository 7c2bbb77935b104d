"""Refusing a config that is not made of counts. A negative one could leave a result unwritten."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gems_core.plugin import Config, ConfigError, Decline, Hardware, Kernel, Plan

_NOT_COUNTS = frozenset({"kernel", "policy"})
_MAY_BE_ZERO = frozenset({"slice_bytes"})


def checked(kernel: Kernel) -> Kernel:
    def plan(problem: Any, hardware: Hardware, config: Config) -> Plan | Decline:
        for name, value in config.items():
            least = 0 if name in _MAY_BE_ZERO else 1
            if name not in _NOT_COUNTS and (type(value) is not int or value < least):
                raise ConfigError(f"{name} must be an integer of at least {least}, not {value!r}")
        return kernel.plan(problem, hardware, config)

    return replace(kernel, plan=plan)
