"""Runs entries of PyTorch's operator database through `load_torch`, with all their samples in one module."""

import functools
import warnings
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree

import cubepy as cb

# Their results have no defined values, or are drawn from another generator. Only shapes and dtypes are compared.
UNDEFINED = ("empty", "new_empty", "rand", "normal", "uniform", "bernoulli", "cauchy", "exponential", "geometric")
UNDEFINED += ("log_normal", "multinomial", "nn.functional.rrelu", "nn.functional.fractional")


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    found = {each.full_name: each for each in op_db if torch.float32 in each.supported_dtypes("cpu")}
    del found["as_strided.partial_views"]  # which reads memory outside its input, and so has no meaning for a copy
    return {name: each for name, each in found.items() if not name.startswith("jiterator")}  # those need CUDA


def _plain(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format) if tensor.layout is torch.strided else tensor


class Samples(torch.nn.Module):
    """Of pairs of an entry and one of its samples."""

    def __init__(self, cases):
        super().__init__()
        self.functions = [entry.op for entry, _ in cases]
        self.leaves, self.nesting = pytree.tree_flatten([(each.input, each.args, each.kwargs) for _, each in cases])

    def tensors(self):
        return [_plain(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, tensors):
        given = iter(tensors)
        leaves = [next(given).clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        calls = zip(self.functions, pytree.tree_unflatten(leaves, self.nesting), strict=True)
        return [function(x, *args, **kwargs) for function, (x, args, kwargs) in calls]


def _is_random(module):
    """Whether PyTorch drew random numbers."""
    before = torch.get_rng_state()
    module(module.tensors())
    return not torch.equal(before, torch.get_rng_state())


def _compare(name, found, expected, compares_values):
    found, expected = (pytree.tree_leaves(each) for each in (found, expected))
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert ours.shape == theirs.shape
        assert str(ours.dtype) == str(cb.from_dlpack(torch.zeros(1, dtype=theirs.dtype), device="cpu").dtype)
        wanted = (theirs.float() if theirs.dtype is torch.bfloat16 else theirs).detach().numpy()
        if compares_values and theirs.is_floating_point():
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(
                ours.numpy(), wanted, rtol=1e-4, atol=1e-5 * min(max(scale, 1), 100), err_msg=name
            )
        elif compares_values:
            np.testing.assert_array_equal(ours.numpy(), wanted, err_msg=name)


def _cases(entry, most):
    samples = list(entry.sample_inputs("cpu", torch.float32))
    return [(entry, each) for each in samples[:: -(-len(samples) // most) if most and samples else 1]]


def check(names, most=None):
    """Raises a `CubeError` if an entry is refused, and `AssertionError` if one is wrong."""
    from torch.testing._internal import common_methods_invocations as database

    torch.manual_seed(0)
    unseeded = mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    with warnings.catch_warnings(action="ignore"), unseeded:
        cases = [case for name in names for case in _cases(entries()[name], most)]
        random = [case[0].full_name.startswith(UNDEFINED) or _is_random(Samples([case])) for case in cases]
        module = Samples(cases)
        expected = module(module.tensors())
        found = cb.deploy.load_torch(module, (module.tensors(),))(module.tensors())
    for k, (entry, _) in enumerate(cases):
        _compare(f"{entry.full_name}, case {k}", found[k], expected[k], not random[k])
