from unittest import mock

import pytest

from nxrt import custom_ops


@pytest.fixture(autouse=True)
def no_definitions_left_behind():
    with mock.patch.dict(custom_ops._defined):
        yield
