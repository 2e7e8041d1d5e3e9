import pytest

pytest.importorskip("triton")


@pytest.fixture
def interpreter(monkeypatch):
    """The provider "cuda" then needs no GPU."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
