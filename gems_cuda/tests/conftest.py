import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs twice: in the simulator, on CPU tensors, and on a GPU."""
    return request.param
