import pytest

import jaxrm
from jaxrm.planning import sizes
from tests.judges.references import HERE


@pytest.fixture(scope="module", autouse=True)
def _short_rows():
    """Rows that a few short records fill."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "CPU_TOKENS", 512)
        yield


@pytest.fixture(scope="module")
def judge(tiny, _short_rows):
    return jaxrm.Scorer(tiny(), **HERE)
