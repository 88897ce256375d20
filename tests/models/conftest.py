import pytest

from costmodel.data.groups import load_groups


@pytest.fixture(scope="session")
def groups():
    """A sample of the shipped H100 records."""
    return load_groups("h100", max_rows=6000)


@pytest.fixture(autouse=True)
def always_short_validation(short_validation):
    pass
