"""A profile in words: its table, and what to expect."""

from __future__ import annotations

import textwrap

from gems_core.profiling.report import Profile, Row
from gems_core.text import printable

HOST_BOUND_BELOW = 0.7
_NO_GAIN = 0.01
_ROUGH_BELOW_S = 2.0
_LONGEST_NAME = 52
_TEXT_WIDTH = 100


def as_text(profile: Profile) -> str:
    paragraphs = [*profile.notes, *verdict(profile)]
    text = "\n".join(textwrap.fill(printable(paragraph), _TEXT_WIDTH) for paragraph in paragraphs)
    return f"{title(profile)}\n\n{_table(profile)}\n\n{text}" if profile.rows else text


def title(profile: Profile) -> str:
    calls = f"{sum(row.calls for row in profile.rows):,} calls"
    if profile.device is None:
        return f"{calls}, by the bytes of their tensors"
    part = "the whole run" if profile.gain is None else "the steady part of the run"
    return f"{calls} on {printable(profile.device)}, watched in {part}"


def name_of(row: Row) -> str:
    name = printable(row.op)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def verdict(profile: Profile) -> list[str]:
    """The sentences that follow the table. The last gives the gain."""
    if not profile.rows:
        return ["No call of an operator was seen on the device, so there is no gain to expect."]
    if profile.device is None:
        return [
            _coverage(profile),
            "No device was timed, so there is no expected gain. Run this on one to get it.",
        ]
    lines, alone = [_coverage(profile)], profile.device_gain or 1.0
    if unknown := [row.share for row in profile.rows if row.outcome == "served" and row.saved_us is None]:
        lines.append("A saving marked ? could not be measured, and counts as none.")
    if any(_is_estimated(row) for row in profile.rows):
        lines.append("A saving marked ~ is scaled up from the layouts that were replayed.")
    if sum(unknown) > _share(profile, "served") / 2:
        return [*lines, "Expected gain: unknown, since most of what gems served was not replayed."]
    if profile.gain is None or profile.busy is None or profile.steady_s is None:
        advice = "The program never ran steadily, so its host's share is unknown. Let it run for longer."
        return [*lines, advice, f"Expected gain: {_gain(alone, 'at most ')}"]
    if profile.steady_s < _ROUGH_BELOW_S:
        lines.append(
            f"This is from only {profile.steady_s:.1f} s of steady running; a longer run is more exact."
        )
    if profile.busy < HOST_BOUND_BELOW:
        lines.append(
            f"The program is bound by its host: the device works only {profile.busy:.0%} of the time. "
            "Larger batches, CUDA graphs or a faster data loader would help more than faster kernels."
        )
    else:
        lines.append(f"The device works {profile.busy:.0%} of the time.")
    if alone - profile.gain > 2 * _NO_GAIN:
        lines.append(f"If the device never waited, the gain would be {alone:.2f}x.")
    return [*lines, f"Expected gain: {_gain(profile.gain)}"]


def _gain(gain: float, bound: str = "") -> str:
    if gain < 1 - _NO_GAIN:
        return f"none. gems makes this program slower, at {gain:.2f}x the speed of stock PyTorch."
    if gain < 1 + _NO_GAIN:
        return "none. gems does not make this program faster."
    return f"{bound}{gain:.2f}x the speed of stock PyTorch."


def _share(profile: Profile, *outcomes: str) -> float:
    return sum(row.share for row in profile.rows if row.outcome in outcomes)


def _coverage(profile: Profile) -> str:
    whole = "the device's time" if profile.device else "these bytes"
    served, lacked = _share(profile, "served"), _share(profile, "lacking", "outside")
    left = _share(profile, "slower", "cannot", "invalid", "off")
    return (
        f"Of {whole}, gems served {served:.0%}, left {left:.0%} to stock PyTorch, "
        f"and has no operator for {lacked:.0%}."
    )


def _table(profile: Profile) -> str:
    measures = ("device ms", "share", "saved ms") if profile.device else ("bytes", "share")
    lines = [("operator", "calls", *measures, "who ran it")]
    for row in profile.rows:
        share = f"{row.share:.1%}"
        cells = (_ms(row.device_us), share, _saved(row)) if profile.device else (_bytes(row.bytes), share)
        lines.append((name_of(row), f"{row.calls:,}", *cells, _who_ran_it(row)))
    first, *middle, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, numbers, middle), last])
        for name, *numbers, last in lines
    )


def _who_ran_it(row: Row) -> str:
    if row.outcome == "served":
        kernels = dict.fromkeys(kernel for detail in row.details for kernel in detail.split("+"))
        return printable(f"served by {row.backend}: {', '.join(kernels)}")
    others = len(row.details) - 1
    more = f" (and {others} other reason{'s' * (others > 1)})" * bool(others)
    return printable(f"{'other code' if row.outcome == 'outside' else 'stock'}: {row.details[0]}{more}")


def _is_estimated(row: Row) -> bool:
    return row.saved_us is not None and row.replayed is not None and row.replayed < 0.9


def _saved(row: Row) -> str:
    if row.saved_us is None:
        return "?" if row.outcome == "served" else ""
    return "~" * _is_estimated(row) + _ms(row.saved_us)


def _ms(us: float | None) -> str:
    return f"{round((us or 0.0) / 1e3, 2) + 0.0:,.2f}"


def _bytes(count: int | None) -> str:
    if count is None:
        return ""
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count} B"
