import pytest
import torch

from tests.group.harness import Pool, Ranks
from tests.support import simulated_cuda
from tests.support.windows import windows_python


@pytest.fixture(scope="session")
def rank_pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def one_card_pool():
    """Ranks whose `device` is a simulated cuda:0."""
    pool = Pool(env=simulated_cuda.environment(1), devices=["cuda:0"])
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def two_card_pool():
    """Even ranks are on a simulated cuda:0, and odd ones on cuda:1."""
    pool = Pool(env=simulated_cuda.environment(2), devices=["cuda:0", "cuda:1"])
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def cuda_pool(request):
    """Ranks on cuda:0: the real one if there is one, or else a simulated one."""
    if torch.cuda.is_available():
        pool = Pool(devices=["cuda:0"])
        request.addfinalizer(pool.close)
        return pool
    return request.getfixturevalue("one_card_pool")


@pytest.fixture(scope="session")
def windows_pool():
    """Ranks under Wine, on the pinned torch."""
    pool = Pool(windows_python())
    yield pool
    pool.close()


@pytest.fixture(params=["gloo", "zmq"])
def transport(request):
    return request.param


@pytest.fixture
def two(rank_pool, transport):
    return Ranks(rank_pool.take(2), transport)


@pytest.fixture
def three(rank_pool, transport):
    return Ranks(rank_pool.take(3), transport)
