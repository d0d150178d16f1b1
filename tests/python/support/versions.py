"""Skips what an older library cannot do itself."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_before(package, release):
    return Version(version(package)) < Version(release)


def needs(package, release, because):
    return pytest.mark.skipif(is_before(package, release), reason=f"before {release}, {because}")
