"""Under Lightning, and on two ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ortclip.torch import ORTModule
from tests.torch.twins import node_names, rows

pytestmark = pytest.mark.slow

X = rows(12, 16, 4)
LABELS = X[..., :3].argmax(-1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


@pytest.mark.parametrize("wrapped", ["module", "network"])
def test_lightning_gives_pytorchs_losses(wrapped, tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network, self.losses, self.nodes = network, [], set()

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch, index):
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss)
            self.losses.append(loss.item())
            self.nodes |= node_names([loss])
            return loss

        def validation_step(self, batch, index):
            self.log("held_out", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    ours = ORTModule(Classifier(network())) if wrapped == "module" else Classifier(ORTModule(network()))
    batches, found = torch.utils.data.DataLoader(list(zip(X, LABELS, strict=True)), None), []
    for model in (ours, Classifier(network())):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet)
        trainer.fit(model, batches, batches)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        found.append((model.losses, trainer.callback_metrics["held_out"], dict(saved)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)
    assert "ORTFunctionBackward" in ours.nodes and "AddmmBackward0" not in ours.nodes
    assert (ours if wrapped == "module" else ours.network)._engine.notes.graphs <= 4


def trained(model, part):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for x, labels in zip(X, LABELS, strict=True):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x[part]), labels[part])).backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), [parameter.detach() for parameter in model.parameters()]


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(ORTModule(network(), fallback=False))
    torch.save(trained(model, slice(rank, None, 2)), folder / str(rank))
    torch.distributed.destroy_process_group()


def test_two_ranks_give_pytorchs_losses(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), 2)
    (first, weights), (second, others) = (torch.load(tmp_path / name) for name in "01")
    torch.testing.assert_close(weights, others, atol=0, rtol=0)
    torch.testing.assert_close(((first + second) / 2, weights), trained(network(), slice(None)), atol=1e-5, rtol=0)
