"""The probe on imitated machines. Several vendors call their device `cuda`, and only NVIDIA's may pass."""

import ctypes
import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from gems_cuda import hardware

H100, A100, V100 = (
    ("NVIDIA H100 80GB HBM3", (9, 0)),
    ("NVIDIA A100-SXM4", (8, 0)),
    ("Tesla V100-SXM2", (7, 0)),
)
NVML_ERROR = 999
# UTF-16 text that was converted as if it were UTF-32, starting with "NV".
GARBLED = b"\xf8\x95\xa0\x81\x8e\xf8\x91\x80\x81\x89"


class Nvml:
    """Answers as libnvidia-ml does: through pointers, with 0 for success. A card of None is lost."""

    def __init__(self, cards, status=0, uuid=None):
        self.cards, self.status, self.users, self.uuid = cards, status, 0, uuid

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
        name.value = os.fsencode(self.cards[handle.value - 1][0])

    def nvmlDeviceGetUUID(self, handle, uuid, length):
        uuid.value = self.uuid or f"GPU-{handle.value - 1}abcdef0-d72c-4106-c12f-20bd9faed9f6".encode()

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self.cards[handle.value - 1][1]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine. Until CUDA has `started`, any question to torch about a device fails the test."""

    def set_up(
        *cards, library=..., cuda="12.8", hip=None, started=False, triton=("triton", "3.4.0"), driver=12080
    ):
        def get_driver_version(version):
            version._obj.value = driver

        libraries = {
            "libnvidia-ml.so.1": Nvml(cards) if library is ... else library,
            "libcuda.so.1": SimpleNamespace(cuDriverGetVersion=get_driver_version),
        }

        def load(name):
            if libraries[name] is None:
                raise OSError(f"{name}: cannot open shared object file")
            return libraries[name]

        def once_started(answer):
            return answer if started else lambda *args: pytest.fail("the probe may have started CUDA")

        def distributions(name):
            return [SimpleNamespace(version=triton[1])] if name == triton[0] else []

        metadata = SimpleNamespace(distributions=distributions)
        util = SimpleNamespace(find_spec=lambda name: triton and ModuleSpec(name, None))
        monkeypatch.setattr(hardware, "importlib", SimpleNamespace(metadata=metadata, util=util))
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(hardware, "_DRIVER_FILES", [tmp_path / "nvidiactl"])
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
        # These two call cudaGetDeviceCount: the first by default, the second for MIG or without NVML.
        monkeypatch.setattr(torch.cuda, "is_available", once_started(lambda: True))
        monkeypatch.setattr(torch.cuda, "device_count", once_started(lambda: len(cards)))
        monkeypatch.setattr(torch.cuda, "get_device_name", once_started(lambda index: cards[index][0]))
        monkeypatch.setattr(torch.cuda, "get_device_capability", once_started(lambda index: cards[index][1]))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return set_up


def refusal():
    verdict = hardware.probe()
    return verdict.reason if verdict else "none"


@pytest.mark.parametrize("cards", [[H100], [A100], [V100, H100], [None, H100]])
def test_nvml_finds_a_card_without_starting_cuda(machine, cards):
    library = Nvml(cards)
    machine(*cards, library=library)
    assert hardware.probe() is None and library.users == 0


@pytest.mark.parametrize(
    ("name", "started"), [("Orin (nvgpu)", False), ("Orin", True), ("Thor", False), ("GRID A100D-80C", False)]
)
def test_a_card_need_not_have_nvidia_in_its_name(machine, name, started):
    machine((name, (8, 7)), started=started)
    assert hardware.probe() is None


@pytest.mark.parametrize("visible", ["0", "GPU-0abc"])
def test_the_garbled_text_of_wsls_555_drivers_is_nvidias(machine, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine(library=Nvml([(GARBLED, (8, 6))], uuid=GARBLED))
    assert hardware.probe() is None


def test_other_names_that_are_not_utf_8_are_refused_by_name(machine):
    machine(("加速卡".encode("gbk"), (8, 0)))
    assert "not an NVIDIA GPU" in refusal()


@pytest.mark.parametrize(
    ("visible", "order", "cause"),
    [
        ("0", "PCI_BUS_ID", "the Tesla V100-SXM2 lacks"),
        ("1", "PCI_BUS_ID", "none"),
        ("0", None, "none"),
        ("1", None, "8.0"),
        ("1", "FASTEST_FIRST", "8.0"),
        (" 1, 0", None, "none"),
        ("1,-1,0", None, "8.0"),
        ("GPU-0abc", None, "8.0"),
        ("GPU-1abcdef0-d72c-4106-c12f-20bd9faed9f6", None, "none"),
        ("MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f", None, "none"),
        ("MIG-GPU-1abcdef0-d72c-4106-c12f-20bd9faed9f6/1/0", None, "none"),
        *[(bad, None, "CUDA_VISIBLE_DEVICES") for bad in ("", " ", "-1", "2,0", "GPU-f", "NoDevFiles")],
    ],
)
def test_only_visible_cards_count(machine, monkeypatch, visible, order, cause):
    machine(V100, H100)
    assert hardware.probe() is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if order:
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert cause in refusal()


@pytest.mark.parametrize("library", [None, Nvml([H100], status=NVML_ERROR), Nvml([None])])
def test_without_nvml_the_drivers_device_file_is_enough(machine, monkeypatch, tmp_path, library):
    machine(H100, library=library)
    assert "no NVIDIA GPU" in refusal()
    (tmp_path / "nvidiactl").touch()
    assert hardware.probe() is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no NVIDIA GPU" in refusal()


def test_once_cuda_runs_its_own_devices_count(machine):
    machine(V100, library=Nvml([V100, H100]), started=True)
    assert "8.0" in refusal()


@pytest.mark.parametrize("name", ["MetaX C500", "Iluvatar BI-V150", "PPU-ZW810E", "K100_AI", "GPU"])
@pytest.mark.parametrize("seen_by", ["an imitation of NVML", "torch", "neither"])
def test_another_vendors_cuda_device_is_refused(machine, name, seen_by):
    card = (name, (8, 0))
    machine(card, library=Nvml([card]) if "NVML" in seen_by else None, started=seen_by == "torch")
    assert ("no NVIDIA GPU" if seen_by == "neither" else repr(name)) in refusal()


def test_torch_xmlir_outweighs_every_sign_of_nvidia(machine, monkeypatch):
    machine(H100)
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
    machine(*cards, **stack)
    assert cause in hardware.probe().reason


@pytest.mark.parametrize("triton", [("triton", "3.10.0"), ("pytorch-triton", "3.6.0+git9844da95")])
def test_later_and_nightly_tritons_pass(machine, triton):
    machine(H100, triton=triton)
    assert hardware.probe() is None


def hardware_of(monkeypatch, card, index=0):
    """The `Hardware` of `card`, with an A100's sizes. No device at another index answers."""
    name, (major, minor) = card
    properties = SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=166912,
        L2_cache_size=40 * 2**20,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", {index: properties}.get)
    return hardware.of_device.__wrapped__(index)


def test_the_constants_come_from_the_device_asked_for(machine, monkeypatch):
    machine(H100, A100, triton=("triton", "3.6.0"))
    found = hardware_of(monkeypatch, A100, index=1)
    assert (found.name, found.arch, found.triton_version) == (A100[0], "80", (3, 6))
    assert (found.compute_units, found.local_memory_bytes, found.cache_bytes) == (108, 166912, 40 * 2**20)
    assert "launch_pdl" in hardware.PROFILES["h100"].options - found.options


@pytest.mark.parametrize(("driver", "offered"), [(12020, False), (12030, True), (13000, True)])
def test_dependent_launches_need_a_driver_whose_graphs_can_hold_them(machine, monkeypatch, driver, offered):
    machine(H100, driver=driver)
    assert ("launch_pdl" in hardware_of(monkeypatch, H100).options) == offered


@pytest.mark.parametrize(("override", "allowed"), [("", True), ("1", True), ("0", False)])
def test_nvidias_own_variable_forbids_tf32(machine, monkeypatch, override, allowed):
    machine(H100, driver=13000)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert hardware_of(monkeypatch, H100).dot_tf32 == allowed
