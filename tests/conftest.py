import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CASPAR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if "CASPAR_DATA" not in os.environ:
        pytest.skip("CASPAR_DATA is not set")
    return Path(os.environ["CASPAR_DATA"])
