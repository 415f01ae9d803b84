import pytest

from tests.cluster.stand_ins import Replicas


@pytest.fixture
async def replicas():
    replicas = Replicas()
    yield replicas
    replicas.close()
