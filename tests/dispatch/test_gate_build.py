"""Building the gate, and doing without it."""

import pytest
import torch

import gems_core as gems
from gems_core.dispatch.gate import library


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CXX", " no-such-compiler ", "no C++ compiler 'no-such-compiler'"),
        ("CXX", "false", "failed to compile; see"),
        ("CXX", "true", "failed to compile; see"),
        ("GEMS_CACHE_DIR", "/dev/null/gems", "cannot be built"),
        ("GEMS_GATE", " Off ", "GEMS_GATE turns it off"),
    ],
)
def test_without_it_python_serves_and_the_cause_is_known(
    variable, value, cause, acme, x, tmp_path, monkeypatch
):
    monkeypatch.setenv("GEMS_GATE", "1")
    monkeypatch.setenv("GEMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    expected = x.flip(0)
    with gems.use("acme"):
        assert all(torch.equal(x.flip(0), expected) for _ in range(2))
    assert len(acme.launched) == 2
    assert cause in library.absence()


def test_one_build_serves_all_who_ask_and_none_waits_for_it(tmp_path):
    compiler, go = tmp_path / "compiler", tmp_path / "go"
    script = (
        f"echo >> {tmp_path}/runs; until [ -e {go} ]; do sleep 0.05; done; for last; do :; done; echo > $last"
    )
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    askers = [library.Library(tmp_path / "cache", str(compiler)) for _ in range(3)]
    for asker in askers:
        asker.start()
    assert [(asker.look(), asker.fault) for asker in askers] == [(None, None)] * 3
    go.touch()
    askers[0].wait()
    assert (tmp_path / "runs").read_text() == "\n"
    assert "too short" in askers[0].fault  # It is no library, and loading it says so.
