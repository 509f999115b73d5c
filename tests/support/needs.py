import os
import shutil

import pytest


def skip_or_fail(reason):
    """Skip a test whose server, browser or data is missing; in CI, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    """Return the path of a program that the test needs."""
    return shutil.which(name) or skip_or_fail(f"{name} is not installed")
