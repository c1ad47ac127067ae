import pytest

from jaxrm.inference import paths
from jaxrm.nn import grouped


@pytest.fixture
def offered(monkeypatch):
    """Offers a CPU the grouped path, with the given product in place of tokamax's."""

    def offer(product):
        monkeypatch.setattr(paths, "why_not_grouped", lambda *_: "")
        monkeypatch.setattr(grouped, "ragged_dot", product)

    yield offer
    paths.compare_with_loop.cache_clear()
