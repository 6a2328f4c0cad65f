"""Whatever is public stays: a removal or a changed signature fails here."""

from tests import public_api

REGENERATE = "run `python -m tests.public_api`, and review the diff"


def test_the_public_api_is_the_pinned_one():
    pinned, found = set(public_api.PIN.read_text("utf-8").splitlines()), set(public_api.describe())
    assert not sorted(pinned - found), f"these are gone or changed. Only if every old call still works, {REGENERATE}"
    assert not sorted(found - pinned), f"these are new. If they are to stay for ever, {REGENERATE}"


def test_a_description_tells_apart_all_that_a_caller_could_notice():
    variants = [
        lambda a, b=1: 0,
        lambda a, b=2: 0,
        lambda a, c=1: 0,
        lambda a, b: 0,
        lambda a, *, b=1: 0,
        lambda a, /, b=1: 0,
    ]
    assert len(set(map(public_api.signature, variants))) == len(variants)
