import pytest

from tests.oracles.calls import using


@pytest.fixture
def case(request):
    """A case of the catalogue, with the methods that it is paired with in force for the whole test."""
    case, method = request.param
    with using(method):
        yield case
