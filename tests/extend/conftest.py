from unittest import mock

import pytest

from nxrt import extensions


@pytest.fixture(autouse=True)
def no_definitions_left_behind():
    with mock.patch.dict(extensions._defined):
        yield
