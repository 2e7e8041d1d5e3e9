import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxscript import FLOAT, opset18, script

import ortclip
from ortclip import Loss
from tests.losses.test_losses import check, classes, passing
from tests.support import normal, parse

TABLE = normal(9, 4)
IDS = np.random.default_rng(0).integers(9, size=(4, 3, 5))
MASK = (np.arange(5) < np.random.default_rng(1).integers(1, 6, (4, 3, 1))).astype(np.int64)


def encoder(rows="n"):
    return parse(
        f"""m (int64[{rows},t] input_ids, int64[{rows},t] attention_mask) => (float[{rows},t,4] hidden) {{
            hidden = Gather(table, input_ids) }}""",
        table=TABLE,
    )


def ranking(anchors, candidates, temperature=0.05):
    scores = F.normalize(anchors) @ F.normalize(candidates).T / temperature
    return F.cross_entropy(scores, torch.arange(len(anchors)))


@pytest.mark.parametrize(("pooling", "members", "rows"), [("mean", 2, "n"), ("first", 3, 1), ("last", 2, 8)])
def test_contrastive_equals_pytorch(pooling, members, rows):
    table, mask = torch.tensor(TABLE).double().requires_grad_(), torch.tensor(MASK[:, :members])
    hidden = table[IDS[:, :members]]
    weights = {"mean": mask, "first": F.one_hot(0 * mask[..., 0], 5), "last": F.one_hot(mask.sum(2) - 1, 5)}[pooling]
    anchors, *others = (hidden * weights[..., None]).sum(2).unbind(1)
    loss = ranking(anchors, torch.cat(others))
    trainer = ortclip.Trainer(ortclip.transform(encoder(rows), loss=Loss("contrastive", pooling=pooling)))
    batch = {"input_ids": IDS[:, :members], "attention_mask": mask}
    assert trainer.evaluate(batch).loss == pytest.approx(loss.item(), rel=1e-5)
    report, norm = trainer.step(batch), torch.autograd.grad(loss, table)[0].norm()
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


@pytest.mark.parametrize("scores", [[4.5, 0, 2, 2], [1, 1, 1, 1]])
def test_cosent_equals_pytorch(scores):
    table, scores = torch.tensor(TABLE).double().requires_grad_(), np.float32(scores)
    cosines = F.cosine_similarity(*(table[IDS[:, :2]] * torch.tensor(MASK[:, :2, :, None])).sum(2).unbind(1))
    gaps = [20 * (cosines[i] - cosines[j]) for i in range(4) for j in range(4) if scores[i] < scores[j]]
    loss = torch.stack([0 * cosines[0], *gaps]).logsumexp(0)
    trainer = ortclip.Trainer(ortclip.transform(encoder(), loss="cosent"))
    report = trainer.step({"input_ids": IDS[:, :2], "attention_mask": MASK[:, :2], "labels": scores})
    norm = torch.autograd.grad(loss, table)[0].norm()
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_contrastive_needs_pairs_to_train_but_not_to_predict():
    trainer = ortclip.Trainer(ortclip.transform(encoder(), loss="contrastive"))
    single = {"input_ids": IDS[:, 0], "attention_mask": MASK[:, 0]}
    with pytest.raises(ortclip.Error, match="Stack each anchor"):
        trainer.step(single)
    np.testing.assert_array_equal(trainer.predict(single)["hidden"], TABLE[IDS[:, 0]])


def test_contrastive_between_two_towers():
    model = parse(
        "m (float[n,4] x, float[n,4] labels) => (float[n,4] a, float[n,4] b) { a = Tanh(x)  b = Neg(labels) }"
    )
    loss = Loss("contrastive", labels="b", temperature=0.5)
    check(model, loss, normal(3, 4), normal(3, 4, seed=1), lambda x, y: ranking(x.tanh(), -y, 0.5))


def dice(p, masks, places):
    return (1 - (2 * (p * masks).sum(places) + 1e-5) / ((p + masks).sum(places) + 1e-5)).mean()


def dice_of_classes(x, labels):
    counted = (labels != -100)[:, None]
    return dice(x.softmax(1) * counted, F.one_hot(labels.clamp(0), 4).movedim(-1, 1) * counted, (2, 3))


@pytest.mark.parametrize(
    ("shape", "activation", "loss", "places"),
    [
        ((2, 1, 3, 5), "Identity", "dice", (1, 2, 3)),
        ((2, 3, 5, 1), "Sigmoid", "dice", (1, 2, 3)),
        ((2, 3, 5), "Identity", "dice", (1, 2)),
        ((2, 4, 3, 5), "Sigmoid", "dice", (2, 3)),
        ((2, 3, 5, 4), "Identity", Loss("dice", exclusive=False, class_axis=-1), (1, 2)),
    ],
)
def test_dice_of_masks(shape, activation, loss, places):
    masks = np.float32(normal(*shape, seed=1) > 0)
    check(passing(shape, activation), loss, normal(*shape), masks, lambda x, y: dice(x.sigmoid(), y, places))


@pytest.mark.parametrize("activation", ["Identity", "Softmax<axis=1>"])
def test_dice_of_classes(activation):
    check(passing((2, 4, 3, 5), activation), "dice", normal(2, 4, 3, 5), classes(2, 3, 5), dice_of_classes)


def test_a_users_loss_may_hold_a_loop():
    @script()
    def transport(y, labels: FLOAT[3, 4]):
        plan = opset18.Exp(y)
        for _ in range(3):
            plan = plan / opset18.ReduceSum(plan, [0])
            plan = plan / opset18.ReduceSum(plan, [1])
        return opset18.ReduceSum(plan * labels, keepdims=0)

    def in_pytorch(x, labels):
        plan = x.exp()
        for _ in range(3):
            plan = F.normalize(F.normalize(plan, 1, 0), 1, 1)
        return (plan * labels).sum()

    check(passing((3, 4)), transport, normal(3, 4), normal(3, 4, seed=1), in_pytorch)
