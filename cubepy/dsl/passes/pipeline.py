"""The order of the passes."""

from __future__ import annotations

from cubepy.dsl.ir import Module
from cubepy.dsl.ir.verifier import verify
from cubepy.dsl.passes.arithmetic import lower_arithmetic
from cubepy.dsl.passes.barriers import relax_barriers
from cubepy.dsl.passes.bounds import check_bounds
from cubepy.dsl.passes.browser_barriers import prove_barriers
from cubepy.dsl.passes.constant_indices import clamp_constant_indices
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.passes.fast_math import withstand_fast_math
from cubepy.dsl.passes.float_atomics import lower_float_atomics
from cubepy.dsl.passes.gradient_marks import remove_gradient_marks
from cubepy.dsl.passes.launch import lower_positions
from cubepy.dsl.passes.loop_exits import add_loop_exits
from cubepy.dsl.passes.narrow import widen_narrow_types
from cubepy.dsl.passes.opaque import hide_from_optimiser
from cubepy.dsl.passes.reports import lower_reports
from cubepy.dsl.passes.scopes import dissolve_scopes, lower_jumps
from cubepy.dsl.passes.signed_maxima import avoid_signed_maxima
from cubepy.dsl.passes.storage import lay_out_storage
from cubepy.dsl.passes.sums import keep_sum_order
from cubepy.dsl.passes.uniformity import check_uniformity
from cubepy.dsl.target import Target


def lower_for_execution(module: Module, has_loop_faults: bool = False) -> Module:
    """What every device needs. The `cpu` device runs the result as it is."""
    module = dissolve_scopes(remove_gradient_marks(module))
    verify(module)
    check_uniformity(module)
    module = lower_positions(lower_reports(check_bounds(module), has_loop_faults))
    return remove_dead_code(dissolve_scopes(module))


def lower_for_shaders(module: Module, target: Target) -> Module:
    """From there, down to what each shader language can say directly."""
    module = lower_float_atomics(relax_barriers(module), target)
    module = hide_from_optimiser(keep_sum_order(module, target), target)
    module = dissolve_scopes(lower_arithmetic(module, target))
    module = widen_narrow_types(lay_out_storage(module, target), target)
    module = prove_barriers(add_loop_exits(withstand_fast_math(module, target), target), target)
    module = lower_jumps(avoid_signed_maxima(module, target))
    return remove_dead_code(clamp_constant_indices(module))
