import pytest


@pytest.fixture
def takes_everything(monkeypatch):
    """The `torch.compile` back end, for tensors on the CPU, and whatever it predicts."""
    torch = pytest.importorskip("torch")
    from tiledsl.fusion.backend import driver, gains

    monkeypatch.setattr(driver, "DEVICE", "cpu")
    monkeypatch.setattr(gains, "is_candidate", lambda *_: True)
    monkeypatch.setattr(gains, "predicted", lambda *_: (0, 1))
    torch.compiler.reset()
    torch.manual_seed(0)
    yield driver
    torch.compiler.reset()
