import pytest

from ortclip.autodiff import registry


@pytest.fixture
def own_rules():
    """Forgets the rules that a test registers."""
    before = dict(registry.GRADIENTS), dict(registry.LOWERINGS)
    yield
    for table, saved in zip((registry.GRADIENTS, registry.LOWERINGS), before, strict=True):
        table.clear()
        table.update(saved)
