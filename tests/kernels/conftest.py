from functools import partial

import pytest


@pytest.fixture
def emulation(emulation):
    """Workers time one replay. The emulation is deterministic, so a second shows nothing that the first does not."""
    change_machine = partial(emulation, replays=1)
    change_machine()
    return change_machine
