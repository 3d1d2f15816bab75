import os

import pytest

from tests.generated.program import FRAMEWORKS
from tests.generated.trial import set_up


@pytest.fixture(scope="session")
def framework():
    name = os.environ.get("FRAMEWORK")
    if name not in FRAMEWORKS:
        pytest.fail(f"FRAMEWORK is {name!r}; set it to one of {', '.join(FRAMEWORKS)}", pytrace=False)
    set_up(name)
    return name
