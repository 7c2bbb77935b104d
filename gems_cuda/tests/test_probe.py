"""The probe on imitated machines. Several vendors call their device `cuda`, and only NVIDIA's may pass."""

import ctypes
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from gems_cuda import hardware, nvml

H100, A100, V100 = ("NVIDIA H100 80GB HBM3", (9, 0)), ("NVIDIA A100-SXM4", (8, 0)), ("NVIDIA V100", (7, 0))
NVML_ERROR = 999


class Nvml:
    """Answers as libnvidia-ml does: through pointers, with 0 for success. A card of None is lost."""

    def __init__(self, cards, status=0):
        self.cards, self.status, self.users = cards, status, 0

    def nvmlInit_v2(self):
        self.users += not self.status
        return self.status

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.value = index + 1
        return 0 if self.cards[index] else NVML_ERROR

    def nvmlDeviceGetName(self, handle, name, length):
        name.value = self.cards[handle.value - 1][0].encode()

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self.cards[handle.value - 1][1]


@pytest.fixture
def machine(monkeypatch):
    """Sets up a machine, and returns the list of questions that would have started CUDA."""

    def set_up(*cards, library=None, cuda="12.8", hip=None, started=False, triton=("triton", "3.4.0")):
        asked = []

        def load(name):
            if library is None:
                raise OSError(f"{name}: cannot open shared object file")
            return library

        def answer(part):
            return lambda index: asked.append(index) or cards[index][part]

        def distributions(name):
            return [SimpleNamespace(version=triton[1])] if name == triton[0] else []

        metadata = SimpleNamespace(distributions=distributions)
        util = SimpleNamespace(find_spec=lambda name: triton and ModuleSpec(name, None))
        monkeypatch.setattr(hardware, "importlib", SimpleNamespace(metadata=metadata, util=util))
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
        monkeypatch.setattr(torch.cuda, "get_device_name", answer(0))
        monkeypatch.setattr(torch.cuda, "get_device_capability", answer(1))
        return asked

    return set_up


@pytest.mark.parametrize("cards", [[H100], [A100], [V100, H100], [None, H100]])
def test_nvml_finds_a_card_without_starting_cuda(machine, cards):
    library = Nvml(cards)
    asked = machine(*cards, library=library)
    assert hardware.probe() is None
    assert not asked and library.users == 0


@pytest.mark.parametrize("library", [None, Nvml([V100], status=NVML_ERROR), Nvml([None])])
def test_torch_is_asked_when_nvml_is_missing_or_silent(machine, library):
    asked = machine(H100, library=library)
    assert nvml.cards() == []
    assert hardware.probe() is None
    assert asked


def test_once_cuda_runs_its_own_device_counts(machine):
    machine(V100, library=Nvml([V100, H100]), started=True)
    assert "8.0" in hardware.probe().reason


@pytest.mark.parametrize("name", ["MetaX C500", "Iluvatar BI-V150", "PPU-ZW810E", "K100_AI", "GPU"])
@pytest.mark.parametrize("imitates_nvml", [False, True])
def test_another_vendors_cuda_device_is_refused_by_name(machine, name, imitates_nvml):
    card = (name, (8, 0))
    machine(card, library=Nvml([card]) if imitates_nvml else None)
    assert repr(name) in hardware.probe().reason


def test_torch_xmlir_outweighs_every_sign_of_nvidia(machine, monkeypatch):
    machine(H100, library=Nvml([H100]))
    monkeypatch.setitem(sys.modules, "torch_xmlir", SimpleNamespace())
    assert "torch_xmlir" in hardware.probe().reason


@pytest.mark.parametrize(
    ("cards", "stack", "cause"),
    [
        ([H100], {"cuda": None}, "not built for CUDA"),
        ([H100], {"cuda": None, "hip": "6.4"}, "not built for CUDA"),
        ([H100], {"hip": "6.4"}, "not built for CUDA"),
        ([], {}, "CUDA_VISIBLE_DEVICES"),
        ([V100], {}, "compute capability 8.0"),
        ([H100], {"triton": None}, "Triton 3.4"),
        ([H100], {"triton": ("triton", "3.3.1")}, "Triton 3.4"),
        ([H100], {"triton": ("triton-ascend", "3.5.0")}, "Triton 3.4"),
    ],
)
def test_what_is_missing_is_named(machine, cards, stack, cause):
    machine(*cards, library=Nvml(cards or [H100]), **stack)
    assert cause in hardware.probe().reason


@pytest.mark.parametrize("triton", [("triton", "3.10.0"), ("pytorch-triton", "3.6.0+git9844da95")])
def test_later_and_nightly_tritons_pass(machine, triton):
    machine(H100, triton=triton)
    assert hardware.probe() is None


def test_the_constants_come_from_the_device_asked_for(machine, monkeypatch):
    machine(H100, A100, triton=("triton", "3.6.0"))
    card = SimpleNamespace(
        name=A100[0],
        major=8,
        minor=0,
        multi_processor_count=108,
        shared_memory_per_block_optin=166912,
        L2_cache_size=40 * 2**20,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", {1: card}.get)
    found = hardware.of_device.__wrapped__(1)
    assert (found.name, found.arch, found.triton_version) == (A100[0], "80", (3, 6))
    assert (found.compute_units, found.local_memory_bytes, found.cache_bytes) == (108, 166912, 40 * 2**20)
    assert "launch_pdl" in hardware.PROFILES["h100"].options - found.options
