"""Notices a driver that left a loop early.

Old llvmpipe gives each plane 65,535 iterations for all its loops together. Once those are spent, every loop ends
after one turn. So one short loop at the end of the kernel tells whether all the earlier ones were whole.
"""

from __future__ import annotations

from cubepy.dsl.ir import Builder, Op, Value, Variable
from cubepy.dsl.ir.nodes import Site
from cubepy.dsl.types import U32


def loops_were_cut(build: Builder, token: Value) -> Value:
    # A token's highest bit is clear, so this is 2. The driver cannot know that, and must keep the loop.
    wanted = build.add(build.apply(Op.SHR, token, 31), 2)
    turns = Variable("turns", U32)
    build.set(turns, 0)
    with build.loop() as label:
        build.break_if(build.apply(Op.GE, build.get(turns), wanted), label)
        build.set(turns, build.add(build.get(turns), 1))
    return build.apply(Op.NE, build.get(turns), wanted)


def cut_loops_site(kernel: str) -> Site:
    message = (
        f"kernel `{kernel}` ran out of loop iterations, so its results cannot be trusted. This software driver "
        "(an old llvmpipe or lavapipe) stops loops after about 65,535 iterations in all per unit. Spread the work "
        'over more units or launches, upgrade Mesa, or use cb.device("cpu").'
    )
    return Site("driver", (message,))
