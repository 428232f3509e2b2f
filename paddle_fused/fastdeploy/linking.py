"""How another op library links against our C++ entry."""

from __future__ import annotations

from pathlib import Path

from .._library import library


def extension_options() -> dict[str, list[str]]:
    """The `include_dirs` and `extra_link_args` of an extension that includes `paddle_fused.h`."""
    path = Path(library.__file__)
    return {
        "include_dirs": [str(path.parent / "include")],
        "extra_link_args": [f"-L{path.parent}", f"-l:{path.name}", f"-Wl,-rpath,{path.parent}"],
    }
