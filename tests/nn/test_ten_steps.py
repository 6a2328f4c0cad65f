"""Networks that between them hold every layer and loss end ten replayed updates with PyTorch's weights."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from tests import rigs
from tests.nn.twins import twins

ACTIVATIONS = "ReLU ReLU6 Hardtanh LeakyReLU PReLU ELU CELU SELU Sigmoid LogSigmoid Hardsigmoid Tanh Softsign Softplus"
ACTIVATIONS += " SiLU Hardswish Mish GELU Identity"


def wired(n, forward, *parts):
    """A module that calls `forward(input, *parts)`."""

    class Wired(n.ModuleList):
        def forward(self, input):
            return forward(input, *self)

    return Wired(parts)


def side_by_side(n, *parts):
    return wired(n, lambda x, *parts: sum(part(x) for part in parts) / len(parts), *parts)


def dense(n):
    activations = side_by_side(n, *(getattr(n, name)() for name in ACTIVATIONS.split()), n.Softmax(1), n.LogSoftmax(1))
    return n.Sequential(n.Linear(7, 10), n.GLU(), n.BatchNorm1d(5, momentum=0.3), activations, n.Linear(5, 3))


def signals(n):
    pads = side_by_side(n, n.ZeroPad1d(1), n.ConstantPad1d(1, 0.5), n.ReflectionPad1d(1), n.ReplicationPad1d((2, 0)))
    pools = n.MaxPool1d(3, 2), n.AvgPool1d(2, 2), n.AdaptiveMaxPool1d(5), n.AdaptiveAvgPool1d(5)
    up = n.ConvTranspose1d(6, 3, 3, 2, 1), n.InstanceNorm1d(3, affine=True), n.Flatten(), n.RMSNorm(27)
    return n.Sequential(n.Conv1d(2, 6, 3, dilation=2, groups=2), pads, side_by_side(n, *pools), *up, n.Linear(27, 3))


def images(n):
    pads = side_by_side(n, n.ZeroPad2d(1), n.ConstantPad2d(1, 0.5), n.ReflectionPad2d(1), n.ReplicationPad2d(1))
    pools = n.MaxPool2d(2), n.AvgPool2d(3, 2), n.AdaptiveMaxPool2d((2, 4)), n.AdaptiveAvgPool2d((2, 4))
    down = n.Conv2d(3, 8, (3, 2), (2, 1), 1, bias=False), n.BatchNorm2d(8), n.ReLU(), pads, side_by_side(n, *pools)
    up = n.PixelShuffle(2), n.InstanceNorm2d(2), n.ConvTranspose2d(2, 2, 2), n.Upsample((4, 6), mode="bilinear")
    up += n.Unfold(2, stride=(2, 1)), n.Fold((4, 6), 2, stride=(2, 1))
    return n.Sequential(*down, *up, n.PixelUnshuffle(2), n.GroupNorm(2, 8), n.Flatten(), n.Linear(48, 3))


def volumes(n):
    pools = n.MaxPool3d(2), n.AvgPool3d(2), n.AdaptiveMaxPool3d((1, 2, 2)), n.AdaptiveAvgPool3d((1, 2, 2))
    down = n.Unflatten(1, (2, 3)), n.Conv3d(2, 3, (1, 2, 3), padding=(0, 1, 1)), n.BatchNorm3d(3)
    up = n.ConvTranspose3d(3, 2, 2, bias=False), n.InstanceNorm3d(2, affine=True, track_running_stats=True)
    return n.Sequential(*down, side_by_side(n, *pools), *up, n.Flatten(), n.Linear(36, 3))


def recurrent(n):
    def forward(tokens, embedding, rnn, gru, lstm):
        x = embedding(tokens.T)
        return rnn(x)[1].sum(0) + gru(x)[0][-1] + lstm(x)[0][-1]

    parts = n.RNN(5, 3, nonlinearity="relu", bidirectional=True), n.GRU(5, 3, 2), n.LSTM(5, 5, proj_size=3)
    return wired(n, forward, n.Embedding(9, 5, padding_idx=2), *parts)


def cells(n):
    def forward(x, rnn, gru, lstm, cosine):
        hidden, cell = lstm(x, (rnn(x, x[:, :3]), gru(x, x[:, 4:])))
        return cell + hidden * cosine(hidden, cell - 1)[:, None]

    return wired(n, forward, n.RNNCell(7, 3), n.GRUCell(7, 3), n.LSTMCell(7, 3), n.CosineSimilarity())


def attention(n):
    transformer = n.Transformer(6, 2, 1, 1, 7, dropout=0.0, batch_first=True, activation="gelu")
    return wired(n, lambda x, model, head: head(model(x, x[:, :3]).mean(1)), transformer, n.Linear(6, 3))


def losses(n):
    """All of them, each from the output, labels and some probabilities."""

    def forward(given, *each):
        output, labels, p = given
        log_p, signs = n.functional.log_softmax(output, 1), labels % 2 * 2 - 1
        inputs = [(output, labels), (log_p, labels), (n.functional.sigmoid(output), p), *[(output, p)] * 5, (log_p, p)]
        inputs += [(output, p, signs), (output, p, 1 - p)]
        return sum(loss(*arguments) for loss, arguments in zip(each, inputs, strict=True)) / len(each)

    of_labels = n.CrossEntropyLoss(label_smoothing=0.1), n.NLLLoss(ignore_index=1)
    pointwise = n.BCELoss(), n.BCEWithLogitsLoss(), n.MSELoss(), n.L1Loss(), n.HuberLoss(delta=0.3), n.SmoothL1Loss()
    others = n.KLDivLoss(reduction="batchmean"), n.CosineEmbeddingLoss(0.1), n.TripletMarginLoss(swap=True)
    return wired(n, forward, *of_labels, *pointwise, *others)


# The shape of an example
NETWORKS = {
    dense: (7,),
    signals: (2, 13),
    images: (3, 5, 6),
    volumes: (6, 3, 5),
    recurrent: (3,),
    cells: (7,),
    attention: (5, 6),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "kind",
    [kind if kind == "cpu" else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in rigs.LIBRARY_DEVICES],
)
@pytest.mark.parametrize("network", NETWORKS)
def test_ten_steps(kind, network, torch, rng):
    def loss(n, module, x, labels, p):
        return losses(n)((module(x), labels, p)) if network is dense else n.CrossEntropyLoss()(module(x), labels)

    with rigs.open_device(kind):
        ours, theirs = twins(torch, network)
        start, options = ours.state_dict(), {"lr": 0.05, "momentum": 0.5}
        optimizer = nn.optim.SGD(ours.parameters(), **options)
        their_optimizer = torch.optim.SGD(theirs.parameters(), **options)
        step = cb.jit(lambda *batch: optimizer.step(loss(nn, ours, *batch).backward()))
        for _ in range(10):
            shape = (5, *NETWORKS[network])
            x = rng.integers(0, 9, shape) if network is recurrent else rng.standard_normal(shape)
            step(*(batch := (x, rng.integers(0, 3, 5), rng.random((5, 3)))))
            their_optimizer.zero_grad()
            loss(torch.nn, theirs, *map(torch.tensor, batch)).backward()
            their_optimizer.step()
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[name].numpy(), expected, rtol=0, atol=2e-5, err_msg=name)
        # Or a wrong gradient could hide in the tolerance. A bias before a norm has none.
        assert "weight" not in name or np.abs(expected.numpy() - start[name].numpy()).max() > 2e-4, name


def test_they_hold_every_layer_and_loss_that_pytorch_can_match(cpu):
    held = {base for make in (*NETWORKS, losses) for module in make(nn).modules() for base in type(module).__mro__}
    public = {name: getattr(nn, name) for name in nn.__all__}
    absent = {name for name, each in public.items() if isinstance(each, type) and issubclass(each, nn.Module)}
    absent -= {cls.__name__ for cls in held} | {"PackedWeight"}  # which is no layer, and which PyTorch lacks
    assert absent == {"Dropout1d", "Dropout2d", "Dropout3d", "ModuleDict", "RotaryEmbedding", "SinusoidalEmbedding"}
