"""Profiles: what a whole class of devices guarantees, so that a desktop can refuse what a phone would."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cubepy.backends.driver import Driver, Hardware, Limits
from cubepy.dsl.target import EMULATED, Target
from cubepy.errors import DeviceError


@dataclass(frozen=True)
class Profile:
    limits: Limits
    parameter_bytes: int
    features: tuple[str, ...] = ()

    def restricted(self, target: Target) -> Target:
        # NumPy needs no emulation to do what a device without these would.
        allowed = (*self.features, *(EMULATED if target.language == "numpy" else ()))
        features = tuple(name for name in target.features if name in allowed)
        return replace(
            target,
            features=features,
            forall_units=min(target.forall_units, self.limits.max_units),
            parameter_bytes=min(target.parameter_bytes, self.parameter_bytes),
        )

    def restrict(self, driver: Driver) -> None:
        sizes = ("max_units", "max_shared_bytes", "max_buffers", "max_array_bytes")
        lowest = {size: min(getattr(driver.limits, size), getattr(self.limits, size)) for size in sizes}
        driver.target, driver.limits = self.restricted(driver.target), replace(self.limits, **lowest)


# Android's baseline, but with WebGPU's 8 buffers. Kernels are chosen for the GPU of a recent phone, of any vendor.
_PHONE_GPU = Hardware(
    "", "phone", "", cores=8, bandwidth=50, registers=64, plane_sizes=(4, 128), has_matrix_units=False
)
_PHONE = Limits(128, 16 << 10, 8, 128 << 20, plane_size=None, fragments=(), hardware=_PHONE_GPU)
# A portable bundle runs on desktops too. Work divided for 8 cores takes a large GPU twice as long, so it is divided
# for many, which costs a small GPU only the partial sums.
_ANY = replace(_PHONE, hardware=replace(_PHONE_GPU, family="any", cores=128, bandwidth=3000))
PROFILES = {"portable": Profile(_ANY, 128), "mobile": Profile(_PHONE, 128, ("f16", "planes"))}


def find_profile(name: object) -> Profile:
    if not isinstance(name, str) or name not in PROFILES:
        raise DeviceError(f"there is no profile {name!r}. Use {' or '.join(map(repr, PROFILES))}.")
    return PROFILES[name]
