"""Geometric means, worst cases and failures, as lines of text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, geometric_mean

from gems_core.bench.report import FUSED, GEMS, OTHER_ATTENTION, STOCK, WHOLE_STEPS, Report, Row, ratio

# Closer to 1 than this, a ratio is within the noise between runs.
_BEHIND = 0.95


def summarise(report: Report, rows: Sequence[Row]) -> list[str]:
    """The summary of one table's rows."""
    kind = rows[0].set
    lines = []
    if limit := _figures(rows, Row.floor_speedup):
        lines.append(f"copy floor: {geometric_mean(limit.values()):.2f}x stock")
    for contender in (GEMS, *report.peers):
        if parts := list(_speed(rows, contender)):
            lines.append(f"{contender}: {', '.join(parts)}")
    rivals = [peer for peer in report.peers if peer != FUSED]
    if kind != "tiny" and (leads := _figures(rows, lambda row: _speedup_over_fastest(row, rivals))):
        behind = [f"{name} ({lead:.2f}x)" for name, lead in leads.items() if lead < _BEHIND]
        lines.append(f"below {_BEHIND}x the fastest of stock and the peers: {', '.join(behind) or 'none'}")
    if growth := _figures(rows, lambda row: row.per_byte):
        lines.append(f"time per byte against the base size: at worst {_extreme(max, growth, '.2f', 'x')}")
    if variants := _figures(rows, lambda row: row.variants):
        lines.append(f"variants compiled: at most {_extreme(max, variants, 'd')}")
    if extras := _figures(rows, Row.new_shape_extra_us):
        lines.append(f"a new shape against a repeated one: at worst {_extreme(max, extras, '+.2f', ' µs')}")
    if gains := _figures(rows, lambda row: ratio(row.speedup(FUSED), row.speedup(GEMS))):
        lines.append(f"{FUSED} against gems unfused: at worst {_extreme(min, gains, '.2f', 'x')}")
    if rows[0].table == WHOLE_STEPS:
        lines += _of_whole_steps(rows, (GEMS, *report.peers))
    for row in rows:
        lines += _of_losses(row, (GEMS, *report.peers))
        lines += [f"{row.name}: stock ran {text}" for text in row.declined]
        lines += [f"{row.name}: {FUSED}: {text}" for text in row.result(FUSED).unfused or ()]
        lines += [
            f"{row.name}: {who} failed: {one.failure}" for who, one in row.results.items() if one.failure
        ]
    return lines


def _speed(rows: Sequence[Row], contender: str) -> Iterator[str]:
    speedups = _figures(rows, lambda row: row.speedup(contender))
    if not speedups:
        return
    mean = geometric_mean(speedups.values())
    over = f"geometric mean of {len(speedups)}" + (
        f" out of {len(rows)}" if len(speedups) < len(rows) else ""
    )
    if rows[0].set == "tiny":
        yield f"{1 / mean:.2f}x stock's host time ({over})"
        yield f"worst {_extreme(max, {name: 1 / x for name, x in speedups.items()}, '.2f', 'x')}"
    else:
        yield f"{mean:.2f}x stock ({over})"
        yield f"worst {_extreme(min, speedups, '.2f', 'x')}"
    if shares := _figures(rows, lambda row: ratio(row.floor_us, row.result(contender).us)):
        yield f"{geometric_mean(shares.values()):.0%} of the floor's speed"
    if firsts := _figures(rows, lambda row: row.result(contender).first_call_s):
        yield f"longest first call {_extreme(max, firsts, '.2f', ' s')}"


def _of_whole_steps(rows: Sequence[Row], contenders: Sequence[str]) -> Iterator[str]:
    for who in contenders:
        memory = {row.name: ratio(row.result(who).extra_bytes, row.result(STOCK).extra_bytes) for row in rows}
        if shares := {name: share for name, share in memory.items() if share}:
            yield f"{who}: peak memory at most {_extreme(max, shares, '.2f', 'x stock')}"
    winners = {row.name: _fastest(row, contenders) for row in rows if any(map(row.speedup, contenders))}
    for who in (*contenders, STOCK):
        if names := [name for name, winner in winners.items() if winner == who]:
            yield f"{who} is fastest on {', '.join(names)}"
    if (most := max(one.side_by_side or 1 for row in rows for one in row.results.values())) > 1:
        yield f"up to {most} first steps ran side by side, so each may be shorter alone"


def _fastest(row: Row, contenders: Sequence[str]) -> str:
    return max((STOCK, *contenders), key=lambda who: 1.0 if who == STOCK else row.speedup(who) or 0.0)


def _of_losses(row: Row, contenders: Sequence[str]) -> Iterator[str]:
    if not any(own := row.loss_gaps(OTHER_ATTENTION)):
        return
    for who in contenders:
        if gaps := row.loss_gaps(who):
            distance = f"{fmean(gaps) / fmean(own):.2f}x as far from stock"
            yield f"{row.name}: {who} is {distance} as stock's {row.other_attention} kernel is"


def _speedup_over_fastest(row: Row, peers: Sequence[str]) -> float | None:
    """gems' speed over that of the fastest of stock and `peers`."""
    return ratio(row.speedup(GEMS), max(row.speedup(rival) or 0.0 for rival in (STOCK, *peers)))


def _figures(rows: Sequence[Row], figure: Callable[[Row], float | None]) -> dict[str, float]:
    return {row.name: value for row in rows if (value := figure(row)) is not None}


def _extreme(pick: Callable[..., str], figures: dict[str, float], spec: str, unit: str = "") -> str:
    name = pick(figures, key=figures.get)
    return f"{figures[name]:{spec}}{unit} ({name})"
