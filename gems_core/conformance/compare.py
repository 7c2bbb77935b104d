"""Say how two observations differ, or nothing if they agree."""

from gems_core.checking.judge import Judge
from gems_core.conformance.observe import Observation


def error_text(error: BaseException | None) -> str:
    return "no error" if error is None else f"{type(error).__name__}: {str(error).strip()}"


def error_difference(expected: Observation, actual: Observation) -> str | None:
    # Later lines may hold a C++ stack trace.
    wanted, got = (error_text(seen.error).splitlines()[0] for seen in (expected, actual))
    if wanted == got:
        return None
    place = f"\nraised in {actual.raised_at}" if actual.raised_at else ""
    return f"expected {wanted}, got {error_text(actual.error)}{place}"


def fact_difference(expected: Observation, actual: Observation, ignore: tuple[str, ...] = ()) -> str | None:
    if expected.facts.keys() != actual.facts.keys():
        return f"expected {list(expected.facts)}, got {list(actual.facts)}"
    for label, facts in expected.facts.items():
        for name, wanted in facts.items():
            got = actual.facts[label].get(name)
            if got != wanted and name not in ignore:
                return f"{label}: expected {name} {wanted}, got {got}"
    return None


def bit_difference(first: Observation, second: Observation) -> str | None:
    """Between two runs of one call."""
    return Judge(lambda _: first.values).fault(second.values)
