"""Each loss has PyTorch's value and gradients."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn

_rng = np.random.default_rng(0)
A, B, C = _rng.standard_normal((3, 7, 5))
P, Q = _rng.uniform(0.05, 0.95, (2, 7, 5))
LABELS, SIGNS = np.array([0, 4, 2, 2, 1, 3, 1]), np.array([1, -1, -1, 1, -1, -1, 1])
# The class, its inputs, and options that are not the defaults. Floats among the inputs get gradients.
CASES = [
    ("NLLLoss", (A, LABELS), {"weight": P[0], "ignore_index": 2}),
    ("L1Loss", (A, np.where(A > 1, A, B)), {}),
    ("HuberLoss", (A, B), {"delta": 0.7}),
    ("SmoothL1Loss", (A, B), {"beta": 0.6}),
    ("BCELoss", (P, Q), {"weight": P[0]}),
    ("BCEWithLogitsLoss", (np.round(A) * 60, Q), {"weight": P[:, :1], "pos_weight": 3 * P[1]}),
    ("KLDivLoss", (A, Q), {"log_target": True, "reduction": "batchmean"}),
    ("CosineEmbeddingLoss", (A, B, SIGNS), {"margin": -0.2}),
    ("TripletMarginLoss", (A, B, C), {"margin": 0.5, "p": 3.0, "eps": 1e-2, "swap": True}),
]
NAMES = [case[0] for case in CASES]


def require_same(torch, name, inputs, options, tracked=3):
    def loss_in(library, package):
        wanted = [x.dtype.kind == "f" and k < tracked for k, x in enumerate(inputs)]
        given = [library.tensor(x, requires_grad=is_wanted) for x, is_wanted in zip(inputs, wanted, strict=True)]
        settings = {key: library.tensor(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
        return getattr(package, name)(**settings)(*given), [x for x in given if x.requires_grad]

    (expected, theirs), (result, ours) = loss_in(torch, torch.nn), loss_in(cb, nn)
    expected.sum().backward()
    grads = result.sum().backward()
    assert result.shape == expected.shape
    np.testing.assert_allclose(result.numpy(), expected.detach(), rtol=1e-5, atol=1e-6)
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(grads[own].numpy(), other.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "inputs", "options"), CASES, ids=NAMES)
def test_options(library_device, torch, name, inputs, options):
    require_same(torch, name, inputs, options)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "inputs", "_"), CASES, ids=NAMES)
def test_defaults(cpu, torch, name, inputs, _, reduction):
    require_same(torch, name, inputs, {"reduction": reduction})


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("BCELoss", ([0.0, 0.0, 1.0, 1.0], [0.0, 1.0, 0.0, 1.0]), {}),
        ("KLDivLoss", ([-1.0, -2.0], [0.0, 1.0]), {}),
        ("NLLLoss", ([[-np.inf, 0.0]], [1]), {}),
        ("SmoothL1Loss", ([1.0, 2.0], [1.0, 0.0]), {"beta": 0.0}),
        ("CosineEmbeddingLoss", ([0.0, 0.0], [1.0, 2.0], 1), {}),
        ("TripletMarginLoss", ([1.0, 2.0], [1.0, 2.0], [1.0, 2.5]), {}),
    ],
    ids=str,
)
def test_edges(cpu, torch, name, inputs, options):
    require_same(torch, name, [np.array(x) for x in inputs], {"reduction": "sum", **options}, tracked=1)


MISTAKES = {
    r"input of shape \(3, 1\) and a target of shape \(3,\)": lambda: nn.L1Loss()(cb.ones((3, 1)), cb.ones(3)),
    "class label 2 is out of range": lambda: nn.NLLLoss()(cb.ones((1, 2)), cb.tensor([2])).item(),
    "weight of shape .* does not broadcast": lambda: nn.BCELoss(cb.ones((2, 3)))(cb.ones(3), cb.ones(3)),
    "delta must be above 0": lambda: nn.HuberLoss(delta=0)(cb.ones(3), cb.ones(3)),
    "reduction must be": lambda: nn.L1Loss(reduction="batchmean"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(cpu, message):
    with pytest.raises(cb.CubeError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("dtype", [cb.f16, cb.f32])
def test_weights_that_are_halves_are_summed_in_f32(cpu, torch, name, dtype):
    x, labels = -np.abs(_rng.standard_normal((40_000, 3))).astype(np.float16), np.arange(40_000) % 3
    weight = np.float16([1, 2, 3])
    expected = getattr(torch.nn.functional, name)(*map(torch.tensor, (x.astype(float), labels, weight.astype(float))))
    for given in (weight, cb.tensor(weight)):
        found = getattr(nn.functional, name)(cb.tensor(x, dtype), cb.tensor(labels), given)
        assert found.dtype is dtype
        assert found.item() == pytest.approx(expected.item(), rel=1e-3)


WEIGHTED = [(name, "weight") for name in ("CrossEntropyLoss", "NLLLoss", "BCELoss", "BCEWithLogitsLoss")]


@pytest.mark.parametrize(("name", "option"), [*WEIGHTED, ("BCEWithLogitsLoss", "pos_weight")])
def test_a_weight_is_a_buffer_that_a_record_may_lack(cpu, torch, name, option, tmp_path):
    def net(weight, package=nn):
        return package.ModuleDict({"head": package.Linear(1, 2), "loss": getattr(package, name)(**{option: weight})})

    saved, loaded, path = net(cb.tensor([1.0, 9.0])), net(np.array([2.0, 3.0])), tmp_path / "weights"
    assert saved.state_dict().keys() == net(torch.ones(2), torch.nn).state_dict().keys()
    net(None).save(path)
    nn.save_checkpoint(tmp_path / "run", model=net(None))
    nn.load_checkpoint(tmp_path / "run", model=loaded.load(path))
    assert getattr(loaded["loss"], option).tolist() == [2, 3]
    saved.save(path)
    weight = getattr(loaded.load(path).to(cb.f64)["loss"], option)
    assert (weight.tolist(), weight.dtype) == ([1, 9], cb.f64)
    with pytest.raises(cb.CubeError, match=r"missing: head\.bias$"):
        loaded.load(path, rename={"bias|^loss": None})


def test_a_weight_that_is_a_parameter_is_trained(cpu):
    loss = nn.BCELoss(nn.Parameter(cb.ones(1)))
    grads = loss(cb.full(1, 0.5), cb.ones(1)).backward()
    assert [grads[each].item() for each in loss.parameters()] == [pytest.approx(np.log(2))]
