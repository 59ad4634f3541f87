import pytest

from xlaops._choice.forcing import prefer


@pytest.fixture
def everything_rewritten():
    """Rewrites each step that can be, however small."""
    with prefer({"accelerate": "rewritten"}):
        yield
