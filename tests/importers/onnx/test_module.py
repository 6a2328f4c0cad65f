"""An imported model is an ordinary module: it is called, trained, saved, replayed and exported like any other."""

import copy

import numpy as np
import onnx
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import OnnxError, UnsupportedOnnxError, load_onnx
from tests.importers.onnx.models import assert_matches_runtime, floats, model

pytestmark = pytest.mark.usefixtures("cpu")

X = floats(5, 4)
WEIGHTS = {"fc.weight": floats(3, 4), "fc.bias": floats(3)}
# It flattens by the batch's size, as exporters write `x.view(len(x), -1)`.
CLASSIFIER = """(float[batch,4] x) => (float[batch,3] logits) {
    count = Shape <end=1> (x)  shape = Concat <axis=0> (count, rest)  rows = Reshape (x, shape)
    sums = Gemm <transB=1> (rows, "fc.weight", "fc.bias")  logits = Mul (sums, half) }"""


def classifier():
    return model(CLASSIFIER, rest=np.int64([-1]), half=np.float32(0.5), **WEIGHTS)


def logits(x, weights=WEIGHTS):
    return (x @ np.asarray(weights["fc.weight"]).T + np.asarray(weights["fc.bias"])) / 2


def assert_close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=tolerance)


def test_it_describes_itself_and_keeps_the_weights_names():
    net = load_onnx(classifier())
    assert (net.input_names, net.input_shapes, net.input_dtypes) == (("x",), (("batch", 4),), (cb.f32,))
    assert (net.output_names, net.output_shapes, net.output_dtypes) == (("logits",), (("batch", 3),), (cb.f32,))
    assert set(net.state_dict()) == {name for name, _ in net.named_parameters()} == set(WEIGHTS)
    assert_close(net.fc.weight, WEIGHTS["fc.weight"])


@pytest.mark.parametrize("name", ["forward", "training", "input_names", "a..b", "fc", "_program", "__class__", "é/1:0"])
def test_no_initializers_name_disturbs_the_module(name):
    nodes = f'a = Add (x, "{name}") y = Mul (a, "fc.w")'
    source = model(f"(float[5,4] x) => (y) {{ {nodes} }}", **{name: floats(4), "fc.w": floats(4, seed=1)})
    net = load_onnx(source).eval()
    assert len(list(net.parameters())) == 2
    assert_matches_runtime(source, X, net=net)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: net(), TypeError, "needs its input `x`"),
        (lambda net: net(X, X), TypeError, "inputs are x, and it got 2 by position"),
        (lambda net: net(X, x=X), TypeError, "and `x`"),
        (lambda net: net(images=X), TypeError, "and `images`"),
        (lambda net: net(X[:, :3]), ValueError, r"`x` has shape \(batch, 4\) in this model, not \(5, 3\)"),
        (lambda net: net({"x": X}), TypeError, r"write net\(\*\*inputs\)"),
        (lambda net: net(np.full((1, 4), 1e39)), OverflowError, r"`x` holds 1e\+39, which is too large for f32"),
        (lambda net: net(X[0]), ValueError, r"not \(4,\)"),
        (lambda net: net(X.astype(np.uint8)), TypeError, "`x` holds f32, not uint8"),
    ],
)
def test_a_wrong_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(load_onnx(classifier()))


def test_any_batch_runs_eagerly_replayed_and_exported(tmp_path):
    net = load_onnx(classifier())
    cb.deploy.export(net, X, tmp_path / "net.cube", batch_sizes=[1])
    for run in (lambda x: net(x=x), cb.jit(net), cb.deploy.load(tmp_path / "net.cube")):
        for x in (X, X[:1], X[::-1].astype(np.float64)):
            assert_close(run(x), logits(x))


def test_it_fits_as_the_same_layers_do():
    layer = nn.Linear(4, 3)
    layer.load_state_dict({name.removeprefix("fc."): value for name, value in WEIGHTS.items()})

    class Twin(nn.Module):
        def forward(self, x):
            return self.fc(x) / 2

    twin, net = Twin(), load_onnx(classifier())
    twin.fc = layer
    for each in (twin, net):
        cb.seed(0)
        nn.compile(each, loss="cross_entropy", optimizer="adam", learning_rate=0.1).fit(X, np.arange(5) % 3, epochs=3)
    assert np.abs(net.fc.weight.numpy() - WEIGHTS["fc.weight"]).min() > 0.01
    assert_close(net(X), logits(X, twin.state_dict()))


def test_what_is_not_learned_is_not_trained():
    nodes = "n = BatchNormalization (x, scale, bias, mean, variance) m = Add (n, mask) y = Mul (m, two)"
    arrays = {name: floats(4, seed=k) ** 2 for k, name in enumerate(["scale", "bias", "mean", "variance"])}
    mask = np.float32([0, 0, -1e9, 0])
    net = load_onnx(model(f"(float[5,4] x) => (y) {{ {nodes} }}", mask=mask, two=np.float32(2), **arrays))
    assert [name for name, _ in net.named_parameters()] == ["scale", "bias"]
    assert {name for name, _ in net.named_buffers()} == {"mean", "variance", "mask"}


def test_new_weights_reach_a_replay_and_a_record_but_no_copy(tmp_path):
    net, new = load_onnx(classifier()), {name: value * 3 for name, value in WEIGHTS.items()}
    fast, copied = cb.jit(net), copy.deepcopy(net)
    fast(X)
    net.load_state_dict(new)
    net.save(tmp_path / "net.safetensors")
    for run in (net, fast, load_onnx(classifier()).load(tmp_path / "net.safetensors")):
        assert_close(run(X), logits(X, new))
    assert_close(copied(X), logits(X))


def test_it_follows_its_weights_to_another_dtype():
    result = load_onnx(classifier()).to(cb.f16)(X)
    assert result.dtype is cb.f16
    assert_close(result, logits(X), 4e-3)


def test_in_mixed_precision_halves_train_the_weights():
    net = load_onnx(classifier())
    with nn.mixed_precision(net, cb.f16):
        result = net(X)
    grad = result.sum().backward()[net.fc.weight]
    assert (result.dtype, grad.dtype) == (cb.f16, cb.f32)
    assert_close(grad, np.tile(X.sum(0) / 2, (3, 1)), 4e-3)


def test_writing_a_result_changes_no_weight_or_input():
    net, x = load_onnx(model("(float[5,4] x) => (x, w, y) { y = Transpose (w) }", w=X * 2)), cb.tensor(X)
    with cb.no_grad():
        for result in net(x):
            result[...] = 0
    assert_close(x, X)
    assert_close(net.w, X * 2)


def test_a_shape_from_an_input_is_a_list_under_jit():
    net = load_onnx(model("(float[5,4] x, int64[2] shape) => (y) { y = Reshape (x, shape) }"))
    for shape in ([2, 10], [4, 5]):
        assert_close(net(X, np.array(shape)), X.reshape(shape))
        assert_close(cb.jit(net)(X, shape), X.reshape(shape))
    with pytest.raises(cb.CubeError, match=r"Reshape node `y`: its `shape` depends on the values.*Python number"):
        cb.jit(net)(X, np.array([2, 10]))


@pytest.mark.parametrize("token", [5, 2**40, -(2**40)])
def test_a_token_out_of_range_is_reported(token):
    net = load_onnx(model("(int64[n] x) => (y) { y = Gather (table, x) }", table=X))
    with pytest.raises(IndexError, match=f"index {token} is out of range for length 5"):
        net(np.array([0, token])).numpy()


def test_all_that_is_unsupported_is_in_one_error():
    text = """(float[2] x, string[2] words, bool c) => (y) {
        a = com.acme.Softcap (x)  b = com.acme.Softcap (a)  d = Cast <to=17> (b)  e = Gelu (x)  f = local.Outer (x)
        y = If (c) <then_branch = t () => (u) { u = com.acme.InBranch (e) }, else_branch = o () => (v) { v = Neg (f) }>
    } <domain: "local", opset_import: ["com.acme": 1]> Outer (p) => (q) { q = com.acme.InFunction (p) }"""
    with pytest.raises(UnsupportedOnnxError) as raised:
        load_onnx(model(text))
    assert str(raised.value).splitlines()[1:-1] == [
        "  Gelu, which opset 18 does not have",
        "  com.acme.InBranch",
        "  com.acme.InFunction",
        "  com.acme.Softcap (2 times)",
        "  the element type float8e4m3fn",
        "  the element type string",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Relu (x)", onnx.defs.onnx_opset_version() + 1, "upgrade onnx"),
        ("y = Add (x, x)", 6, "Add as opset 6 defines it"),
        ("y = Relu (z)", 18, "`z` is read, but no input"),
        ("y = Relu (z) z = Neg (y)", 18, "depends on itself"),
        ("y = Softmax <dim=0> (x)", 18, "attribute `dim`"),
        ("y = Concat (x, x)", 18, "lacks the attribute `axis`"),
        ("y = Relu (x, x)", 18, "has 2 inputs"),
        ("y = Relu (x) y = Neg (y)", 18, "`y` is given twice"),
    ],
)
def test_a_node_that_breaks_its_opset_is_refused(nodes, opset, message):
    with pytest.raises(OnnxError, match=message):
        load_onnx(model(f"(float[2] x) => (y) {{ {nodes} }}", opset))


def test_a_function_that_calls_itself_is_refused():
    text = '(float[2] x) => (y) { y = local.F (x) } <domain: "local"> F (p) => (q) { q = local.F (p) }'
    with pytest.raises(OnnxError, match="nests over"):
        load_onnx(model(text))


@cb.elementwise
def softcap(v, cap):
    return cap * cb.tanh(v / cap)


def test_a_users_op_is_trained_replayed_and_exported(tmp_path):
    source = model("(float[5,4] x) => (y) { a = Mul (x, w) y = com.acme.Softcap <cap=2.0> (a) }", w=floats(4))
    net = load_onnx(source, ops={"com.acme.Softcap": lambda x, cap: softcap(x, cap)})
    cb.deploy.export(net, X, tmp_path / "net.cube")
    inner = np.tanh(X * floats(4) / 2)
    for run in (net, cb.jit(net), cb.deploy.load(tmp_path / "net.cube")):
        assert_close(run(X), 2 * inner)
    assert_close(net(X).sum().backward()[net.w], ((1 - inner**2) * X).sum(0))


def test_a_users_op_replaces_ours_and_may_write_its_input():
    def doubled(x):
        x *= 2
        return x

    net = load_onnx(model("(float[5,4] x) => (y) { a = Relu (x) y = Add (a, x) }"), ops={"Relu": doubled})
    assert_close(net(X), 3 * X)


def test_a_users_op_gets_numbers_where_it_asks_for_them():
    def cut(x, at: cb.Const[int]):
        return x[:at], x[at:]

    source = model("(float[5,4] x) => (y, z) { y, z = com.acme.Cut (x, at) }", at=np.int64(2))
    first, rest = cb.jit(load_onnx(source, ops={"com.acme.Cut": cut}))(X)
    assert_close(first, X[:2])
    assert_close(rest, X[2:])


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: 3, "returns a tensor"), (lambda x, y: x, "missing 1 required")]
)
def test_a_mistake_in_a_users_op_names_the_node(function, message):
    net = load_onnx(model("(float[5,4] x) => (y) { y = com.acme.Own (x) }"), ops={"com.acme.Own": function})
    with pytest.raises(cb.CubeError, match=f"com.acme.Own node `y`.*{message}"):
        net(X)
