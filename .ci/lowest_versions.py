"""Print a pin for the lowest version that pyproject.toml allows of each dependency but torch."""

from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("gems-core")):
    needed = not requirement.marker or requirement.marker.evaluate({"extra": "check"})
    if needed and requirement.name != "torch":
        for bound in requirement.specifier:
            if bound.operator == ">=":
                print(f"{requirement.name}=={bound.version}")
