import pytest

from offbeat.storage.files import StorageError
from offbeat.storage.lease import Lease


def test_a_newer_lease_ends_the_older(tmp_path):
    older = Lease(tmp_path)
    older.check()
    Lease(tmp_path).check()
    with pytest.raises(StorageError, match="taken over"):
        older.check()
