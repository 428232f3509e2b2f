"""Compiles and links every kernel and binding for AMD cards, and inspects the device code."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tools import dev_build, recipe

WAVEFRONT = 64
SPARE_SHARED_BYTES = (64 - 48) * 1024  # what `launch` leaves of a DCU block's shared memory


def kernel_records(assembly: str) -> Iterator[dict[str, str]]:
    """The metadata that the compiler lists for each kernel, which ends with its wavefront size."""
    record: dict[str, str] = {}
    for name, value in re.findall(r"(?m)^    \.(\w+): +(\S+)$", assembly):
        record[name] = value
        if name == "wavefront_size":
            yield record
            record = {}


def faults_of(record: dict[str, str]) -> Iterator[str]:
    if int(record["wavefront_size"]) != WAVEFRONT:
        yield f"has a wavefront of {record['wavefront_size']} lanes"
    if spilled := int(record["vgpr_spill_count"]):
        yield f"spills {spilled} vector registers"
    if (static := int(record["group_segment_fixed_size"])) > SPARE_SHARED_BYTES:
        yield f"has {static} bytes of static shared memory, and may not fit"


def check(source: Path, target: str) -> list[str]:
    (listing,) = (recipe.ROOT / "build/hip").glob(f"{source.stem}-hip-*-{target}.s")
    records = list(kernel_records(listing.read_text()))
    if "PF_KERNEL(" in source.read_text() and not records:
        return [f"{source.name}: no kernels were found for {target}"]
    print(f"{source.name}, {target}: {len(records)} kernels")
    return [
        f"{record['name']} on {target} {fault}" for record in records for fault in faults_of(record)
    ]


if __name__ == "__main__":
    dev_build.build("hip")
    pairs = [
        (source, target) for source in recipe.sources("*.cu") for target in dev_build.HIP_TARGETS
    ]
    if faults := [fault for pair in pairs for fault in check(*pair)]:
        raise SystemExit(subprocess.check_output("c++filt", input="\n".join(faults), text=True))
