import pytest

from tests.k8s.manifests import OVERLAYS, Overlay


@pytest.fixture(params=OVERLAYS)
def overlay(request):
    return Overlay(request.param)
