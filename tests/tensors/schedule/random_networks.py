"""Seeded networks of awkward shapes, views and writes, which run alike on cubepy and on PyTorch in float64."""

import contextlib
import functools
import math
import random
import types

import numpy as np

import cubepy as cb


@cb.kernel
def _weigh_by_place(out: cb.Array, x: cb.Array) -> None:
    out.flat[cb.index()] = x.flat[cb.index()] * out.dtype(cb.index() % 3 - 1)


class Ours:
    ops, functional = cb, cb.nn.functional
    permute, flip, settle = map(staticmethod, (cb.permute_dims, cb.flip, cb.realize))

    @staticmethod
    def own(x):
        return x.copy()

    @staticmethod
    @cb.custom_op
    def weighed(x):
        out = cb.zeros_like(x)
        _weigh_by_place.forall(x.size)(out, x)
        return out


Ours.weighed.backward(lambda grad, result, x: Ours.weighed(grad))


class Theirs:
    def __init__(self, torch):
        self.ops, self.functional = torch, types.SimpleNamespace(**vars(torch.nn.functional))
        for name in ("batch_norm", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))):
            setattr(self.functional, name, functools.partial(self._in_one_layout, getattr(self.functional, name)))
        self.permute, self.flip, self.own, self.settle = torch.permute, torch.flip, torch.clone, id

    @staticmethod
    def _in_one_layout(layer, x, weight, *settings):
        """In float64, PyTorch's gradient is wrong for some layouts, as finite differences show."""
        y = layer(*(each.flatten().clone().view(each.shape) for each in (x, weight)), *settings)
        y.register_hook(lambda grad: grad.flatten().clone().view(grad.shape))
        return y

    def weighed(self, x):
        return x * (self.ops.arange(x.numel()) % 3 - 1).reshape(x.shape)


class Network:
    """Each step takes images of shape `(count, channels, *size)` and gives others. `leaf` gives a weight of a shape."""

    def __init__(self, seed, library, leaf, is_smooth):
        self.random, self.library, self.leaf, self.is_smooth = random.Random(seed), library, leaf, is_smooth
        self.ops, self.functional, self.steps, self.results = library.ops, library.functional, [], []

    def pick(self, *choices):
        return self.random.choice(choices)

    def each(self, x, *choices):
        return [self.pick(*choices) for _ in x.shape[2:]]

    def channels(self):
        return self.pick(1, 2, 3, 4, 4, 6, 8, 8, 16, 16, 20, 32)

    def weight(self, *shape):
        """Often a view: permuted, cut from a larger array, reversed or broadcast."""
        kind, axis = self.random.randrange(8), self.random.randrange(len(shape))
        if kind == 0:
            order = self.random.sample(range(len(shape)), len(shape))
            return self.library.permute(self.leaf([shape[k] for k in order]), tuple(np.argsort(order).tolist()))
        if kind == 1:
            start, step, after = self.pick(0, 1, 4, 8), self.pick(1, 1, 2), self.pick(0, 3, 4)
            end = start + step * shape[axis]
            whole = self.leaf([end + after if k == axis else n for k, n in enumerate(shape)])
            return whole[(slice(None),) * axis + (slice(start, end, step),)]
        if kind == 2:
            return self.library.flip(self.leaf(shape), (axis,))
        if kind == 3:
            return self.ops.broadcast_to(self.leaf([1 if k == axis else n for k, n in enumerate(shape)]), shape)
        return self.leaf(shape)

    def run(self, length):
        size = self.pick([1], [16], [37], [1, 1], [4, 4], [7, 5], [8, 6], [2, 17], [3, 4, 2])
        x = self.weight(self.pick(1, 1, 2, 3), self.channels(), *size)
        steps = [self.convolve] * 3 + [self.spread, self.pool, self.pool, self.multiply, self.attend, self.normalize]
        steps += [self.view, self.view, self.combine, self.combine, self.write, self.join, self.launch]
        for _ in range(length):
            step = self.pick(*steps) if math.prod(x.shape) < 6000 else self.shrink
            x = step(x)
            self.steps.append(f"{step.__name__} {tuple(x.shape)}")
            if (fate := self.random.random()) < 0.2:
                self.results.append(x)
            elif fate < 0.3:
                self.library.settle(x)
        return [*self.results, x]

    def shrink(self, x):
        return x[:, :16, ::2]

    def _filters(self, x):
        groups = self.pick(1, 1, x.shape[1], *(n for n in (2, 4) if x.shape[1] % n == 0))
        outputs = self.channels() if groups == 1 else groups * self.pick(1, 1, 2, 4)
        return groups, outputs, self.each(x, 1, 1, 2, 3, 3), self.each(x, 1, 1, 2, 3), self.each(x, 1, 1, 1, 2)

    def convolve(self, x):
        groups, outputs, taps, stride, dilation = self._filters(x)
        least = [max(0, -((n - (t - 1) * d - 1) // 2)) for n, t, d in zip(x.shape[2:], taps, dilation, strict=True)]
        padding = [n + self.pick(0, 0, 1) for n in least]
        weight = self.weight(outputs, x.shape[1] // groups, *taps) / math.sqrt(x.shape[1] // groups * math.prod(taps))
        bias = self.weight(outputs) if self.pick(0, 1) else None
        return getattr(self.functional, f"conv{len(taps)}d")(x, weight, bias, stride, padding, dilation, groups)

    def spread(self, x):
        groups, outputs, taps, stride, dilation = self._filters(x)
        padding, extra = [self.pick(0, (t - 1) // 2) for t in taps], [self.random.randrange(s) for s in stride]
        transposed = getattr(self.functional, f"conv_transpose{len(taps)}d")
        weight = self.weight(x.shape[1], outputs // groups, *taps)
        return transposed(x, weight, None, stride, padding, extra, groups, dilation) / math.sqrt(x.shape[1] // groups)

    def pool(self, x):
        name = f"{'avg' if self.is_smooth else self.pick('max', 'max', 'avg')}_pool{x.ndim - 2}d"
        if not self.pick(0, 1, 1):
            return getattr(self.functional, f"adaptive_{name}")(x, self.each(x, 1, 2, 3, 5))
        taps = [min(n, self.pick(2, 3)) for n in x.shape[2:]]
        padding = [self.pick(0, t // 2) for t in taps]
        return getattr(self.functional, name)(x, taps, self.each(x, 1, 2), padding, ceil_mode=self.pick(False, True))

    def multiply(self, x):
        axis, outputs = self.pick(1, -1), self.channels()
        rows = x.swapaxes(axis, -1)
        batch = [self.pick(1, n) for n in rows.shape[:-2]][self.pick(0, 1, 9, 9) :]
        depth = rows.shape[-1]
        if self.pick(0, 1):
            return (rows @ self.weight(*batch, depth, outputs) / math.sqrt(depth)).swapaxes(axis, -1)
        return (self.weight(*batch, outputs, depth) @ rows.mT / math.sqrt(depth)).mT.swapaxes(axis, -1)

    def attend(self, x):
        count, channels = x.shape[:2]
        heads = self.pick(*(n for n in (1, 2) if channels % n == 0))
        query = x.reshape(count, heads, channels // heads, -1).mT
        key = value = query
        if self.pick(0, 1, 1):
            leading = self.pick(1, count), self.pick(1, heads), self.pick(1, 5, 16, 33, 70)
            key, value = self.weight(*leading, query.shape[3]), self.weight(*leading, self.pick(4, 16, query.shape[3]))
        scores, kind, mask = (*query.shape[:3], key.shape[2]), self.pick("plain", "causal", "added", "bool"), None
        if kind in ("added", "bool"):
            mask = self.weight(*[self.pick(1, n) for n in scores[self.pick(0, 1, 2) :]])
            mask = mask > -0.5 if kind == "bool" else mask
        y = self.functional.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal")
        return y.mT.reshape(count, -1, *x.shape[2:])

    def normalize(self, x):
        kind, channels = self.random.randrange(4), x.shape[1]
        if kind == 0:
            mean, variance = self.weight(channels).detach(), self.weight(channels).detach() ** 2 + 1
            return self.functional.batch_norm(x, mean, variance, self.weight(channels), self.weight(channels))
        if kind == 1:
            rows = self.functional.layer_norm(x.swapaxes(1, -1), [channels], self.weight(channels), eps=0.5)
            return rows.swapaxes(1, -1)
        axes = tuple(self.random.sample(range(x.ndim), self.pick(1, 2)))
        return self.functional.softmax(x, axes[0]) * 3 if kind == 2 else x - x.mean(axes, keepdims=True) / 2

    def view(self, x):
        kind, axis = self.random.randrange(4), self.random.randrange(x.ndim)
        if kind == 0:
            return self.library.permute(x, tuple(self.random.sample(range(x.ndim), x.ndim)))
        if kind == 1:
            return x[(slice(None),) * axis + (slice(x.shape[axis] // self.pick(2, 4), None, self.pick(1, 1, 2)),)]
        if kind == 2:
            return self.library.flip(x, (axis,))
        return x.reshape(*x.shape[:2], -1) if self.pick(0, 1) else x.reshape(x.shape[0], -1, *x.shape[1:2])

    def combine(self, x):
        alike = [each for each in self.results if each.shape == x.shape]
        other = alike[-1] if alike else self.weight(*[self.pick(1, n) for n in x.shape])
        return self.pick(lambda: self.ops.tanh(x) + other, lambda: self.ops.sin(other) * x, lambda: other - x)()

    def write(self, x):
        """What was derived before the write keeps its contents."""
        x, axis = self.library.own(x), self.random.randrange(x.ndim)
        before, index = x * 0.5, (slice(None),) * axis + (slice(x.shape[axis] // 2, None),)
        if self.pick(0, 1):
            self.library.settle(x)
        x[index] = self.weight(*x[index].shape)
        x += before if self.pick(0, 1) else 1
        return x

    def join(self, x):
        axis = self.pick(1, 1, -1)
        if self.pick(0, 1):
            return self.ops.concat([x, self.ops.cos(x)], axis)
        return x[:, [self.random.randrange(x.shape[1]) for _ in range(4)]]

    def launch(self, x):
        return self.library.weighed(x)


def _loss(results, ops):
    return sum(ops.sin(each).sum() for each in results)


def check(seed, torch, dtype=cb.f32, length=4):
    """Results and gradients, eagerly or replayed, before and after some weights change."""
    rng, values, is_half = np.random.default_rng(seed), [], dtype is not cb.f32
    has_gradients, is_replayed = seed % 2, seed // 2 % 2

    def drawn(shape):
        return rng.integers(-96, 96, shape) / 64 if is_half else rng.uniform(-1.5, 1.5, shape).astype(np.float32)

    def theirs():
        leaves = []

        def leaf(shape):
            values.extend([drawn(shape)] if len(leaves) == len(values) else [])
            leaves.append(torch.tensor(values[len(leaves)], dtype=torch.float64, requires_grad=True))
            return leaves[-1]

        network = Network(seed, Theirs(torch), leaf, is_smooth=bool(has_gradients and is_half))
        results = network.run(length)
        if has_gradients:
            results += torch.autograd.grad(_loss(results, torch), leaves, materialize_grads=True)
        return [each.detach().numpy() for each in results], network.steps

    def ours(first):
        leaves = [first, *weights[1:]]
        remaining = iter(leaves)
        results = Network(seed, Ours, lambda _: next(remaining), bool(has_gradients and is_half)).run(length)
        if has_gradients:
            grads = _loss(results, cb).backward()
            results += [grads[each] if each in grads else cb.zeros_like(each) for each in leaves]
        return results

    expected, steps = theirs()
    weights = [cb.tensor(each, dtype, requires_grad=True) for each in values]
    run = cb.jit(ours) if is_replayed else ours
    tolerance = {cb.f32: 1e-4, cb.f16: 2e-2, cb.bf16: 0.15}[dtype]
    for turn in range(3 if is_replayed else 1):
        if turn:
            for k in rng.choice(len(values), 2):
                values[k] = drawn(values[k].shape)
                with cb.no_grad():
                    weights[k][...] = cb.tensor(values[k], dtype)
            expected, _ = theirs()
        with contextlib.nullcontext() if has_gradients else cb.no_grad():
            found = run(weights[0])
        if seed // 4 % 2:
            cb.realize(*found)
        for number, (result, wanted) in enumerate(zip(found, expected, strict=True)):
            message = f"seed {seed}, turn {turn}, result {number} of {steps}"
            limit = tolerance * max(np.abs(wanted).max(), 1)
            np.testing.assert_allclose(result.numpy().astype(float), wanted, 0, limit, err_msg=message, strict=True)
