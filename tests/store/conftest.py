import pytest

from tests.store.support import disk  # noqa: F401
from vguard.store.instance import InstanceStore


@pytest.fixture
def warnings(said):
    return said


@pytest.fixture
def open_store(tmp_path, warnings):
    stores = []

    def open_store(root=tmp_path / "state", name="8000", environ=None):
        stores.append(InstanceStore.open(root, name, environ or {}))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()
