"""Precautions for Turnip, Mesa's driver for Adreno."""

from __future__ import annotations

from cubepy.errors import DeviceError

# The fault is in Mesa's `nir_opt_uub`, which is of late 2025. 26.1.6 has it, and 26.2.6 is the oldest seen to be right.
_FIRST_SUSPECT, _SOUND = (25, 3), (26, 2, 6)


def miscompiles_signed_max(device_name: str, mesa_version: tuple[int, ...]) -> bool:
    return "Turnip" in device_name and _FIRST_SUSPECT <= mesa_version < _SOUND


def unguarded_code_error(kernel: str, is_raw: bool) -> DeviceError:
    """For finished code with a signed maximum, which `passes.signed_maxima` has therefore not seen."""
    other_way = "write it with @cb.kernel" if is_raw else "export the bundle again"
    return DeviceError(
        f"kernel `{kernel}` takes a maximum of signed integers, which this release of the Turnip driver can get wrong. "
        f"Install Mesa {'.'.join(map(str, _SOUND))} or later, or {other_way}."
    )
