import gc
import os
from importlib.metadata import entry_points

import pytest
import torch

# pytest would otherwise register each plugin's project folder under the name of its package.
for entry in entry_points(group="gems.backends"):
    entry.load()

# Stand-in devices would start a build of the gate, and take it up midway. Its own tests turn it on.
if not torch.cuda.is_available():
    os.environ["GEMS_GATE"] = "0"

# By default the collector goes through the objects of torch and of the tests again and again.
gc.set_threshold(20_000)

LONGEST = ("test_packaging.py", "test_triton_3_0.py")
STOCK = torch.index_select, torch.select


def pytest_collection_modifyitems(items):
    """Start with the longest tests, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    for item in items if not torch.cuda.is_available() else ():
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Importing PyG replaces these two functions with ones that take fewer forms."""
    torch.index_select, torch.select = STOCK
