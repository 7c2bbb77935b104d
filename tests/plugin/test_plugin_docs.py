"""The guide quotes real plugins. Run this file as a script to copy those in plugins/ into it again."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/write-a-plugin.md"
LISTING = re.compile(r'^```python title="((?:plugins|tests)/.*?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)


def test_the_guides_worked_examples_are_real_plugins():
    listings = LISTING.findall(GUIDE.read_text())
    assert listings
    for path, code in listings:
        assert code in (ROOT / path).read_text(), __doc__


def renewed(listing):
    """A file in plugins/ is quoted whole, and one in tests/ only in part."""
    path, code = listing.groups()
    return listing[0].replace(code, (ROOT / path).read_text()) if path.startswith("plugins/") else listing[0]


if __name__ == "__main__":
    GUIDE.write_text(LISTING.sub(renewed, GUIDE.read_text()))
