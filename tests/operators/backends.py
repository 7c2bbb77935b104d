"""The devices that the operators' tests run on, and the kernels that serve them there."""

import dataclasses

import pytest

import gems_core as gems
from gems_core.backends import discovery, interpreter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def cuda_kernels(device, profile="one-sm", **settings):
    """gems-cuda's kernels: on a GPU for every call, and on the CPU simulated as `profile`."""
    pytest.importorskip("gems_cuda")
    defaults = {"simulate": True, "profile": profile} if device == "cpu" else {"routing": "always"}
    return gems.use("cuda", **defaults | settings)


def chip_without_dot(monkeypatch, **fields):
    """Gives the interpreter a profile with no ``tl.dot``, and returns the settings that choose it."""
    chip = dataclasses.replace(interpreter.BACKEND.hardware(0), dot_dtypes=frozenset(), **fields)
    monkeypatch.setitem(interpreter.BACKEND.profiles, "plain", chip)
    discovery.plugins.cache_clear()
    return {"backend": "interpreter", "simulate": True, "profile": "plain"}
