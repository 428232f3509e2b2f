"""The library shows other code only its entries, so its internals cannot clash with theirs."""

import pytest
from processes import run

from paddle_fused._library import library

pytestmark = pytest.mark.host


def test_only_the_module_and_the_public_header_are_exported():
    listing = run("nm", "--dynamic", "--defined-only", "--demangle", library.__file__, cwd="/")
    names = {line.split(maxsplit=2)[2].split("(")[0] for line in listing.splitlines()}
    assert names == {"PyInit__C", "paddle_fused::GroupSwigluWithMasked"}
