import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LISTING = re.compile(r'^```python title="((?:plugins|tests)/.*?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)


def test_the_guides_worked_examples_are_real_plugins():
    listings = LISTING.findall((ROOT / "docs/write-a-plugin.md").read_text())
    assert listings
    for path, code in listings:
        assert code in (ROOT / path).read_text(), path
