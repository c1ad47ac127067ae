"""These tests compile for NVIDIA's cards. They need JAX's CUDA plugin, and no GPU or torch."""

import pytest

from jaxrm.errors import UserError
from jaxrm.parallel.cards import CARDS


@pytest.fixture(scope="session", autouse=True)
def _need_the_cuda_plugin():
    try:
        CARDS["h100"].devices(1)
    except UserError as error:
        pytest.skip(str(error))
