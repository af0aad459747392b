import pytest
from rocm_stand_in import StandIn


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def gpu(stand_in, monkeypatch):
    """The stand-in, in the place of HIP. Whatever a test allocates on it must be freed."""
    monkeypatch.setenv("TIRSCHED_HIP_LIBRARY", str(stand_in.path))
    before = stand_in.counter("allocations").value
    yield stand_in
    assert stand_in.counter("allocations").value == before
