import os
import tempfile
from pathlib import Path

import pytest

from tests.admin.images import Image


@pytest.fixture(scope="session")
def image():
    if os.geteuid():
        pytest.skip("debootstrap needs root")
    with tempfile.TemporaryDirectory(prefix="wake-image") as directory:
        yield Image(Path(directory))
