import pytest

from tests.rehearsal.host import Hosts


@pytest.fixture(scope="package")
def hosts():
    hosts = Hosts()
    yield hosts
    hosts.close()
