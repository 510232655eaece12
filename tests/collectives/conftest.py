import pytest

from tests.collectives.harness import Pool, Ranks


@pytest.fixture(scope="session")
def rank_pool():
    pool = Pool()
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
