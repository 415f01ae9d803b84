import pytest

from tests.ubatch.gpu.host.launcher import GpuHost


@pytest.fixture(scope="package")
def host():
    host = GpuHost()
    yield host
    host.close()
