"""Listing the cards that CUDA would show, through NVIDIA's management library, which does not start CUDA."""

from __future__ import annotations

import ctypes
import os
import re
from typing import NamedTuple

_TEXT_BYTES = 96
# WSL's 555 drivers garble their text, which then starts with this byte.
_GARBLED = b"\xf8"


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    uuid: str | None = None


def visible_cards() -> list[Card] | None:
    """None if NVML cannot tell. It lists every card, so ``CUDA_VISIBLE_DEVICES`` is applied here."""
    if (cards := _cards()) is None:
        return None
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # NVML numbers cards by their bus. CUDA puts the fastest first, taken here to be the newest.
        cards.sort(key=lambda card: card.capability, reverse=True)
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    visible: list[Card] = []
    for entry in setting.split(","):
        if not (named := _named(entry.strip(), cards)):
            break  # CUDA ignores all that follows a bad entry.
        visible += named
    return visible


def _named(entry: str, cards: list[Card]) -> list[Card]:
    """The cards that one entry of ``CUDA_VISIBLE_DEVICES`` may stand for."""
    if entry.startswith("MIG-"):
        # A slice has a UUID of its own, and only cards that are new enough for Triton can be sliced.
        return cards
    if entry.startswith("GPU-"):
        prefix = entry.removeprefix("GPU-").lower()
        return [card for card in cards if card.uuid is None or card.uuid.startswith(prefix)]
    index = re.match(r"\+?\d+", entry)
    return cards[int(index[0]) :][:1] if index else []


def _cards() -> list[Card] | None:
    """Every card that answers. The library's functions return 0 on success."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if library.nvmlInit_v2():
        return None
    count = ctypes.c_uint()
    failed = library.nvmlDeviceGetCount_v2(ctypes.byref(count))
    cards = [card for index in range(count.value) if (card := _card(library, index))]
    library.nvmlShutdown()
    return None if failed or (count.value and not cards) else cards


def _card(library: ctypes.CDLL, index: int) -> Card | None:
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name, uuid = ctypes.create_string_buffer(_TEXT_BYTES), ctypes.create_string_buffer(_TEXT_BYTES)
    if (
        library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        or library.nvmlDeviceGetName(handle, name, _TEXT_BYTES)
        or library.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
    ):
        return None
    has_uuid = not library.nvmlDeviceGetUUID(handle, uuid, _TEXT_BYTES) and uuid.value.isascii()
    return Card(
        "NVIDIA GPU" if name.value.startswith(_GARBLED) else name.value.decode(errors="replace"),
        (major.value, minor.value),
        uuid.value.decode().removeprefix("GPU-").lower() if has_uuid else None,
    )
