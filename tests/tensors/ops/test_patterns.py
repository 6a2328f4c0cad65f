"""`einsum` and `rearrange` against NumPy, and their errors word for word."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cubepy as cb
from tests import rigs
from tests.tensors.ops.op_table import Pick


@settings(max_examples=200)
@given(st.integers(0, 1 << 30))
def test_random_einsums(cpu, seed):
    pick = Pick(seed)
    lengths = {letter: pick.choice([0, 1, 2, 2, 3, 3, 3, 5]) for letter in "abAc"}
    terms, arrays = [], []
    for _ in range(pick.randint(1, 4)):
        letters = pick.choices(list(lengths), k=pick.randint(0, 3))
        own = {letter: 1 if pick.random() < 0.1 else length for letter, length in lengths.items()}
        shape = [own[letter] for letter in letters]
        if pick.random() < 0.3:
            at = pick.randint(0, len(letters))
            letters[at:at], shape[at:at] = ["..."], pick.choice([(), (2,), (3, 1), (3, 2)])
        terms.append("".join(letters))
        arrays.append(pick.integers(-3, 4, shape).astype(np.float32))
    pattern = ", ".join(terms)
    if pick.random() < 0.7:
        present = [letter for letter in lengths if letter in pattern]
        output = [*pick.sample(present, pick.randint(0, len(present))), *["..."] * ("..." in pattern)]
        pattern += " -> " + "".join(pick.sample(output, len(output)))
    first = cb.tensor(arrays[0], requires_grad=True)
    result = cb.einsum(pattern, first, *arrays[1:])
    np.testing.assert_array_equal(result.numpy(), np.einsum(pattern, *arrays), strict=True)
    # It is linear in each operand.
    direction = pick.integers(-3, 4, first.shape)
    slope = (result.sum().backward()[first] * direction).sum()
    assert slope.item() == np.einsum(pattern, direction, *arrays[1:]).sum()


def test_a_chain_is_contracted_from_its_small_end(cpu):
    column = cb.ones((1 << 16, 2))  # the first two, taken together, would be too large for a tensor
    assert cb.einsum("ia,ja,jb->b", column, column, column).tolist() == [2.0**33] * 2


@pytest.mark.parametrize(
    ("pattern", "lengths", "in_numpy"),
    [
        ("a b c -> c a b", {}, lambda x: x.transpose(2, 0, 1)),
        ("b t (h d) -> b h t d", {"h": 2}, lambda x: x.reshape(2, 3, 2, 4).transpose(0, 2, 1, 3)),
        (
            "a b (c d) -> (d a) 1 (b c) ()",
            {"d": 2},
            lambda x: x.reshape(2, 12, 2).transpose(2, 0, 1).reshape(4, 1, 12, 1),
        ),
        ("first ... -> ... first", {}, lambda x: x.transpose(1, 2, 0)),
        ("... last -> last (...)", {"last": 8}, lambda x: x.reshape(6, 8).T),
        ("a ... b (1 x) -> (x ... a b)", {}, lambda x: x.transpose(2, 0, 1).ravel()),
    ],
)
def test_rearrange(cpu, pattern, lengths, in_numpy):
    values = np.arange(48, dtype=np.float32).reshape(2, 3, 8)
    x = cb.tensor(values, requires_grad=True)
    result = cb.rearrange(x, pattern, **lengths)
    np.testing.assert_array_equal(result.numpy(), in_numpy(values), strict=True)
    np.testing.assert_array_equal((result * in_numpy(values)).sum().backward()[x].numpy(), values)


def test_attention_heads_on_each_device(library_device, rng):
    values = rng.integers(-3, 4, (5, 6)).astype(np.float32)
    heads = cb.rearrange(cb.tensor(values), "t (h d) -> h t d", h=2)
    expected = np.einsum("qhd,khd->hqk", *[values.reshape(5, 2, 3)] * 2)
    np.testing.assert_array_equal(cb.einsum("hqd,hkd->hqk", heads, heads).numpy(), expected)


EINSUM_MISTAKES = """
einsum got lengths 3 and 2 for `j`
    ij,jk->ik
       ^

einsum got shape (2, 3) for 3 axes
    ij,ijk
       ^^^

einsum's pattern is for 1 tensors, and it got 2
    ij->i
    ^^^^^

einsum's output has `k` though no input has it
    ij,ij->k
           ^

einsum's output has `i` twice
    ij,ij->ii
            ^

einsum got lengths 2 and 3 for a diagonal
    ii,ij
     ^

einsum's output needs `...`, since its inputs have axes there
    ...j,ij->i
             ^

einsum's pattern has `...` twice for one tensor
    ...i...,ij
        ^^^

einsum's pattern cannot have parentheses. Use rearrange first.
    i(jk),ij
     ^^^^

an axis of einsum is one letter, not `2`
    i2,ij
     ^

einsum's pattern cannot have `-` here
    ij,ij-i
         ^

einsum's pattern cannot have `,` here
    ij,ij->i,j
            ^
"""
REARRANGE_MISTAKES = """
this `(` of rearrange's pattern is not closed
    a (b c -> a b c
      ^

this `(` of rearrange's pattern is not closed
    a b -> (a b
           ^

rearrange's pattern cannot have `(` here
    a b -> ((a) b)
            ^

rearrange's pattern cannot have `2` here
    a 2 -> a
      ^

rearrange's pattern must be one list of axes, `->`, and another
    a b
    ^^^

rearrange's pattern has `width` on one side only
    height width -> height
           ^^^^^

rearrange's pattern has `a` twice on one side
    a a -> a
      ^

rearrange got shape (2, 3) for 3 axes
    a b c -> a b c
    ^^^^^

rearrange cannot work out `b`. Pass its length as b=.
    a (b c) -> a b c
      ^^^^^

this axis of shape (2, 3) has length 3, which is not a multiple of 2
    b (a c) -> a b c
      ^^^^^

this axis of shape (2, 3) has length 3, which is not 1
    a 1 -> a
      ^

rearrange cannot split an axis into `...`
    a (...) -> a ...
       ^^^
"""


@pytest.mark.parametrize(
    "message",
    [message for mistakes in (EINSUM_MISTAKES, REARRANGE_MISTAKES) for message in mistakes.strip().split("\n\n")],
    ids=lambda message: message.splitlines()[1].strip(),
)
def test_mistakes_are_pointed_at(cpu, message):
    x, pattern = cb.ones((2, 3)), message.splitlines()[1].strip()
    lengths = {"a": 2} if "a" in pattern.replace("(", " ").split() else {}
    with pytest.raises(ValueError) as caught:
        cb.einsum(pattern, x, x) if message in EINSUM_MISTAKES else cb.rearrange(x, pattern, **lengths)
    assert str(caught.value) == message
    assert isinstance(caught.value, cb.CubeError)


def test_lark_is_imported_only_when_used():
    program = "import sys, cubepy; print('lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=rigs.ROOT, text=True) == "False\n"
