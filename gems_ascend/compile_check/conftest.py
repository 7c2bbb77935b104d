import pytest
import vendor


def pytest_addoption(parser):
    parser.addoption(
        "--everything",
        action="store_true",
        help="also lower the layout, shape and dtype sweeps, the odd workloads, and every call for the 950",
    )


@pytest.fixture(autouse=True, scope="session")
def _offline_compiler(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, vendor.last_stage():
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
