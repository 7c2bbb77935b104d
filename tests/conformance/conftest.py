import shutil
from pathlib import Path

import pytest

from gems_core.backends.discovery import plugins
from gems_core.conformance.subject import Subject


@pytest.fixture(scope="module")
def subject():
    return Subject.find("interpreter")


@pytest.fixture(scope="session")
def faulty_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("faulty_plugin.py"), site)
    metadata = site / "gems_faulty-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: gems-faulty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[gems.backends]\nfaulty = faulty_plugin\n")
    return site


@pytest.fixture
def faulty(faulty_site, monkeypatch):
    """Installs the backend `faulty`, for worker processes too."""
    monkeypatch.syspath_prepend(faulty_site)
    plugins.cache_clear()
    yield
    plugins.cache_clear()
