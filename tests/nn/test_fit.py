"""What `fit` does around the step: validation, schedules, precision, callbacks and failures."""

import copy
import functools
import os
import re
import signal

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.nn.optim import lr_scheduler
from tests import rigs

X = np.random.default_rng(0).standard_normal((50, 2))
Y = (X > 0).sum(1)


class Watched(nn.Module):
    """It keeps a running sum as a batch norm would."""

    def __init__(self):
        self.register_buffer("total", cb.zeros(()))
        self.register_buffer("bits", cb.tensor(0), persistent=False)

    def forward(self, x):
        if self.training:
            self.total += x.detach().astype(cb.f32).mean()
            self.bits[...] = x.dtype.bits
        return x


def network():
    cb.seed(0)
    return nn.Sequential(nn.Linear(2, 16), Watched(), nn.ReLU(), nn.Linear(16, 3))


def weights(module):
    return np.concatenate([value.numpy().ravel() for value in module.state_dict().values()])


def fit(model, *data, **options):
    return model.fit(*(data or (X, Y)), **{"verbose": False, **options})


@pytest.mark.parametrize("every", ["epoch", "step"])
def test_fit_is_pytorchs_loop_and_plans_once_for_each_shape(cpu, torch, traces, every):
    ours, theirs = (
        network(),
        torch.nn.Sequential(torch.nn.Linear(2, 16), *[torch.nn.ReLU()] * 2, torch.nn.Linear(16, 3)),
    )
    theirs.load_state_dict({name: torch.tensor(p.numpy()) for name, p in ours.named_parameters()})
    optimizer, their_optimizer = nn.optim.AdamW(ours.parameters(), 0.05), torch.optim.AdamW(theirs.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(their_optimizer, 9)
    options = {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 9), "schedule_every": every}
    model = nn.compile(ours, optimizer=optimizer, metrics=["accuracy"], clip_grad_norm=0.5, accumulate=2, **options)
    history = fit(model, epochs=3, batch_size=11, shuffle=False, validation_data=(X[:22], Y[:22]))

    x, y = torch.tensor(X).float(), torch.tensor(Y)
    for epoch in range(3):
        total = 0
        for rows in (slice(0, 22), slice(22, 44), slice(44, 50)):
            their_optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(theirs(x[rows]), y[rows])).backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            their_optimizer.step()
            total += loss.item() * len(y[rows])
            if every == "step" or rows.stop == 50:
                schedule.step()
        assert history["loss"][epoch] == pytest.approx(total / 50, rel=1e-5)
        assert history["val_accuracy"][epoch] == pytest.approx((theirs(x).argmax(1) == y)[:22].double().mean())
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(own.numpy(), other.detach(), atol=1e-5)
    assert [rows for rows, _ in traces] == [11, 6, 11]  # the last to validate


@pytest.mark.parametrize("half", [pytest.param(cb.f16, marks=pytest.mark.slow), cb.bf16], ids=str)
def test_mixed_precision_follows_f32(library_device, half):
    with cb.device("cpu"):
        expected = fit(nn.compile(network(), learning_rate=0.02), epochs=6, batch_size=25)["loss"]
    model = nn.compile(network(), learning_rate=0.02, mixed_precision=half)
    assert fit(model, epochs=6, batch_size=25)["loss"] == pytest.approx(expected, rel=0.02)
    assert model.module[1].bits.item() == 16
    assert {parameter.dtype for parameter in model.module.parameters()} == {cb.f32}


def test_loss_scaling_backs_off_until_the_gradients_fit(cpu):
    model = nn.compile(nn.Linear(2, 1), "mse", "sgd", 0.1, mixed_precision=cb.f16)
    fit(model, X, X @ [20, -30], epochs=20, batch_size=10)
    assert model.scaler.get_scale() < 65536
    np.testing.assert_allclose(model.module.weight.numpy(), [[20, -30]], atol=0.05)


def test_evaluate(cpu):
    model = nn.compile(network(), metrics={"accuracy": "accuracy", "first": lambda output, y: output[:, 0]})
    logits, labels = model.predict(X), np.where(np.arange(50) % 7, Y, -100)
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(50), Y])
    expected = {"loss": loss, "accuracy": np.mean(logits.argmax(1) == Y), "first": logits[:, 0].mean()}
    assert model.evaluate(X, Y, 7) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(list(zip(X, Y, strict=True))) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(X, labels, 7)["accuracy"] == np.mean((logits.argmax(1) == Y)[labels >= 0])
    binary = nn.compile(nn.Linear(2, 1), "bce_with_logits", metrics=["accuracy"])
    assert binary.evaluate(X, Y > 0)["accuracy"] == np.mean((binary.predict(X)[:, 0] > 0) == (Y > 0))


@pytest.mark.parametrize("weight", [None, np.array([1, 0, 3], np.float32)], ids=["plain", "weighted"])
def test_the_mean_loss_is_over_the_labels_that_count(cpu, torch, weight):
    net, labels = network(), np.where((np.arange(50) < 10) | (np.arange(50) % 3 == 0), 9, Y)
    logits, their_weight = torch.tensor(nn.compile(net).predict(X)), None if weight is None else torch.tensor(weight)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), their_weight, ignore_index=9).item()
    options = {"weight": None if weight is None else cb.tensor(weight), "ignore_index": 9}
    for loss in (nn.CrossEntropyLoss(**options), functools.partial(nn.functional.cross_entropy, **options)):
        model = nn.compile(net, loss, "sgd", 0.0)  # no label of the first batch counts
        assert model.evaluate(X, labels, 10)["loss"] == pytest.approx(expected, rel=1e-5)
        assert fit(model, X, labels, batch_size=10, shuffle=False)["loss"] == pytest.approx([expected], rel=1e-5)


def test_accuracy_knows_what_the_outputs_of_a_loss_mean(cpu):
    chances, is_high = np.linspace(0.01, 0.99, 50)[:, None], Y[:, None] > 0
    scores = np.random.default_rng(1).random((50, 3))
    binary, of_classes = np.mean((chances > 0.5) == is_high), np.mean(scores.argmax(1) == Y)
    for loss, x, y, expected in [
        (nn.functional.binary_cross_entropy, chances, is_high * 1.0, binary),
        ("mse", chances, is_high * 1.0, binary),
        ("mse", 2 * chances - 1, is_high * 2.0 - 1, binary),
        (nn.functional.cross_entropy, scores, np.eye(3)[Y], of_classes),
        (nn.functional.kl_div, scores, np.eye(3)[Y], of_classes),
        ("mse", scores, np.eye(3)[Y], of_classes),
        ("bce", scores, np.eye(3)[Y], np.mean((scores > 0.5) == np.eye(3)[Y])),
    ]:
        assert nn.compile(nn.Identity(), loss, metrics=["accuracy"]).evaluate(x, y)["accuracy"] == expected


def test_a_named_optimizer_trains_a_head_that_was_replaced(cpu):
    early, late = network(), network()
    model = nn.compile(early, "cross_entropy", "sgd", 0.1)
    for net in (early, late):
        cb.seed(1)
        net[3] = nn.Linear(16, 3)
    for each in (model, nn.compile(late, "cross_entropy", "sgd", 0.1)):
        fit(each, shuffle=False)
    np.testing.assert_array_equal(weights(early), weights(late))


def test_a_copy_of_a_trained_model_goes_on_by_itself(cpu):
    fit(model := nn.compile(network()))
    twin, before = copy.deepcopy(model), weights(model.module)
    fit(twin, shuffle=False)
    np.testing.assert_array_equal(weights(model.module), before)
    fit(model, shuffle=False)
    np.testing.assert_array_equal(weights(model.module), weights(twin.module))


def test_predict_and_evaluate_replay_their_batches_and_see_later_changes(cpu, traces):
    model = nn.compile(network())
    expected = model.predict(X)
    np.testing.assert_allclose(model.predict(X, batch_size=8), expected, atol=1e-6)
    model.evaluate(X, Y, batch_size=10)
    assert [rows for rows, _ in traces] == [8, 10]
    model.module.append(nn.ReLU())
    np.testing.assert_allclose(model.predict(X, batch_size=8), np.maximum(expected, 0), atol=1e-6)


def test_a_tuple_of_arrays_is_the_inputs_of_the_module(cpu):
    class Difference(nn.Sequential):
        def forward(self, a, b):
            return super().forward(a - b)

    one, two = nn.compile(network()), nn.compile(Difference(*network()))
    expected = fit(one, X / 2, Y, validation_data=[X / 2, Y], shuffle=False)
    assert fit(two, (X, X / 2), Y, validation_data=((X, X / 2), Y), shuffle=False) == expected
    assert two.predict((X, X / 2), 8).tolist() == one.predict(X / 2, 8).tolist()
    with pytest.raises(cb.CubeError, match=r"equal numbers of rows, not \[50, 3\]"):
        two.predict((X, X[:3]))


def test_arrays_datasets_and_loaders_train_alike_with_or_without_replay(cpu):
    results, examples = [], list(zip(X, Y, strict=True))
    for data, jit in [
        ((X, Y), True),
        ((X, Y), False),
        ([examples], True),
        ([nn.data.DataLoader(examples, 32, True)], True),
    ]:
        fit(model := nn.compile(network(), jit=jit), *data, epochs=2)
        results.append(weights(model.module).tolist())
    assert results[1:] == results[:-1]


def test_a_loss_that_reads_back_trains_without_replay(cpu):
    seen = []

    def loss(output, target):
        seen.append(target.tolist())
        return nn.functional.cross_entropy(output, target)

    with pytest.warns(UserWarning, match="without replay"):
        fit(nn.compile(network(), loss), batch_size=25, shuffle=False)
    assert seen == Y.reshape(2, 25).tolist()


def test_early_stopping_restores_the_best_epoch_and_a_plateau_lowers_the_rate(cpu):
    optimizer = nn.optim.Adam((net := network()).parameters(), 0.05)
    model = nn.compile(net, optimizer=optimizer, scheduler=lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
    wrong = X, (Y + 1) % 3
    history = fit(model, epochs=50, validation_data=wrong, callbacks=[nn.EarlyStopping(patience=2)])
    assert np.argmin(history["val_loss"]) == len(history["loss"]) - 3
    assert model.evaluate(*wrong)["loss"] == pytest.approx(min(history["val_loss"]))
    assert history["lr"][-2:] == pytest.approx([0.05, 0.005])


class At(nn.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run):
        if run.step == self.step:
            self.action(run)


def test_ctrl_c_ends_a_step_and_keeps_a_checkpoint(cpu, ctrl_c, tmp_path):
    options, handler = {"epochs": 3, "batch_size": 10}, signal.getsignal(signal.SIGINT)
    fit(unbroken := nn.compile(network()), **options)
    fit(stopped := nn.compile(network()), **options, callbacks=[At(7, lambda run: run.stop())])
    options |= {"checkpoint": tmp_path / "run", "callbacks": [At(7, lambda _: signal.raise_signal(signal.SIGINT))]}
    with pytest.raises(KeyboardInterrupt):
        fit(model := nn.compile(network()), **options)
    assert signal.getsignal(signal.SIGINT) is handler
    assert model.predict(X).tolist() == stopped.predict(X).tolist()
    assert model.history["loss"] == unbroken.history["loss"][:1]
    assert fit(model := nn.compile(network()), **options)["loss"] == pytest.approx(unbroken.history["loss"])
    assert weights(model.module).tolist() == weights(unbroken.module).tolist()


def test_nan_in_the_data_is_found_and_spoils_no_weight(library_device):
    x = X.copy()
    x[23, 1] = np.nan
    with cb.device("cpu"):
        fit(expected := nn.compile(network()), X[:20], Y[:20], batch_size=10, shuffle=False)
    with pytest.raises(FloatingPointError, match="NaN in epoch 1, at batch 3 of 5: row 23 of x holds nan"):
        fit(model := nn.compile(network()), x, Y, batch_size=10, shuffle=False)
    np.testing.assert_allclose(weights(model.module), weights(expected.module), atol=1e-6)


def test_divergence_does_not_replace_a_good_checkpoint(cpu, tmp_path):
    model = nn.compile(nn.Linear(2, 1), "mse", "sgd", 100)
    with pytest.raises(cb.CubeError, match=r"became infinite .* Try a learning rate below 100"):
        fit(model, X, X[:, 0], epochs=99, checkpoint=tmp_path / "run", checkpoint_every=1)
    assert np.isfinite(nn.load_checkpoint(tmp_path / "run")["model"]["weight"]).all()


def test_the_history_plots(cpu, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    history = fit(nn.compile(network(), metrics=["accuracy"]), epochs=2, validation_data=(X, Y))
    try:
        panels = history.plot().axes
    except ImportError:
        rigs.lacking("History.plot", "install matplotlib")
    lines = [list(line.get_ydata()) for panel in panels for line in panel.lines]
    assert lines == [history[name] for name in ("loss", "val_loss", "accuracy", "val_accuracy")]


def test_a_long_epoch_writes_lines_to_a_log(cpu, monkeypatch, capfd):
    monkeypatch.setattr("cubepy.nn.training.progress._LOG_SECONDS", -1)
    nn.compile(network()).fit(X, Y)
    assert re.match(r"(epoch 1/1  [12]/2  loss [\d.]+\n){2}epoch", capfd.readouterr().out)


MISTAKES = {
    "in validation_data, x has 50 rows, but y has 3": lambda m: fit(m, validation_data=(X, Y[:3])),
    r"in validation_data, row \d+ of y has label 3": lambda m: fit(m, validation_data=(X, Y + 1)),
    "class label 7 is out of range": lambda m: fit(m, [(X[0], 7)]),
    "Give fit some validation_data": lambda m: fit(m, callbacks=[nn.EarlyStopping()]),
    "x is a TensorDataset, whose": lambda m: m.predict(nn.data.TensorDataset(X, X)),
    "y is missing": lambda m: fit(m, X),
    "has its own targets, batch_size": lambda m: fit(m, nn.data.DataLoader([(X[0], 0)]), batch_size=2),
    "inputs and then the target": lambda m: fit(m, list(X)),
    "checkpoint_every needs a file": lambda m: fit(m, checkpoint_every=5),
    "cannot write": lambda m: fit(m, checkpoint=os.path.join(__file__, "run")),
    "label 2, but a binary loss": lambda m: fit(nn.compile(nn.Linear(2, 1), "bce_with_logits")),
    "the loss must be one number": lambda m: fit(nn.compile(m.module, nn.CrossEntropyLoss(reduction="none"))),
    "`weight` is NaN after step 1.* sqrt at 0": lambda m: fit(
        nn.compile(nn.Linear(2, 1), lambda output, y: cb.sqrt(output * 0).sum()), batch_size=50
    ),
    "there is no metric 'acc'": lambda m: nn.compile(m.module, metrics=["acc"]),
    "belongs to another optimizer": lambda m: nn.compile(m.module, scheduler=lr_scheduler.StepLR(m.optimizer, 1)),
    "takes cb.f16 or cb.bf16": lambda m: nn.compile(m.module, mixed_precision=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(cpu, message):
    with pytest.raises(cb.CubeError, match=message):
        MISTAKES[message](nn.compile(network()))
