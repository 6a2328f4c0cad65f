"""Runs an entry of PyTorch's operator database through `load_torch`, with all its samples in one module."""

import functools
import warnings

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

    return {each.full_name: each for each in op_db if torch.float32 in each.supported_dtypes("cpu")}


class Samples(torch.nn.Module):
    def __init__(self, entry, samples):
        super().__init__()
        self.function = entry.op
        self.leaves, self.nesting = pytree.tree_flatten([(each.input, each.args, each.kwargs) for each in samples])

    def tensors(self):
        return [leaf.detach().clone().contiguous() for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, tensors):
        given = iter(tensors)
        leaves = [next(given).clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return [self.function(x, *args, **kwargs) for x, args, kwargs in pytree.tree_unflatten(leaves, self.nesting)]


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


def check(name, most=None, only=None):
    """Raises `TorchError` if the entry is refused, and `AssertionError` if it is wrong."""
    from torch.testing._internal import common_methods_invocations as database

    entry = entries()[name]
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = list(entry.sample_inputs("cpu", torch.float32))
        samples = samples[:: -(-len(samples) // most) if most and samples else 1] if only is None else [samples[only]]
        seeded, database.wrapper_set_seed = database.wrapper_set_seed, lambda op, *args, **kwargs: op(*args, **kwargs)
        try:
            modules = [Samples(entry, [each]) for each in samples]
            random = [name.startswith(UNDEFINED) or _is_random(each) for each in modules]
            whole = Samples(entry, samples)
            expected = whole(whole.tensors())
            found = cb.deploy.load_torch(whole, (whole.tensors(),))(whole.tensors())
        finally:
            database.wrapper_set_seed = seeded
    for k, is_random in enumerate(random):
        _compare(f"{name}, sample {k}", found[k], expected[k], not is_random)
