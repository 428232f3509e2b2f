"""Compiles and links every kernel and binding for AMD cards, and inspects the device code."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tools import dev_build, recipe

WAVEFRONT = 64
SPARE_SHARED_BYTES = (64 - 48) * 1024  # what `launch` leaves of a DCU block's shared memory

# Debian's HIP headers and device libraries, in a form that a clang newer than they are accepts.
CURRENT_CLANG_FLAGS = [
    *("-xhip", "--no-default-config", "--rocm-path=/usr", "-mcode-object-version=4"),
    "--rocm-device-lib-path=/usr/lib/x86_64-linux-gnu/amdgcn/bitcode",
    f"-I{recipe.ROOT / 'tools/stubs/current_clang'}",
]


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
    folder = (recipe.ROOT / "build" / dev_build.object_path("hip", source)).parent
    (listing,) = folder.glob(f"{source.stem}-hip-*-{target}.s")
    name = source.relative_to(recipe.OPS)
    records = list(kernel_records(listing.read_text()))
    if "PF_KERNEL(" in source.read_text() and not records:
        return [f"{name}: no kernels were found for {target}"]
    print(f"{name}, {target}: {len(records)} kernels")
    return [
        f"{record['name']} on {target} {fault}" for record in records for fault in faults_of(record)
    ]


def compiles_with(clang: str, source: Path) -> bool:
    """Stops at the device's assembly, so that clang needs no linker of its own version."""
    flags = [*CURRENT_CLANG_FLAGS, *recipe.HIPCC_FLAGS, f"-I{recipe.OPS}"]
    output = ["--offload-arch=gfx90a", "--cuda-device-only", "-S", "-o", os.devnull]
    return subprocess.run([clang, *flags, *output, source]).returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", help="a current clang++ that must also compile the kernels")
    clang = parser.parse_args().clang

    dev_build.build("hip")
    pairs = [
        (source, target) for source in recipe.sources("*.cu") for target in dev_build.HIP_TARGETS
    ]
    if faults := [fault for pair in pairs for fault in check(*pair)]:
        raise SystemExit(subprocess.check_output("c++filt", input="\n".join(faults), text=True))

    if clang:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            if not all(pool.map(partial(compiles_with, clang), recipe.sources("*.cu"))):
                raise SystemExit(f"{clang} did not compile every kernel")
