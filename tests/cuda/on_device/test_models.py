"""Whole models: one partition each, compiled for every GPU and run on the first."""

import os

import pytest

from benchmarks.sources import exported
from benchmarks.workloads import models
from nxrt.runtime import cuda
from tests.cuda.on_device.support import planned
from tests.support import assert_close, on_ort, random

pytestmark = pytest.mark.slow
IS_HARDWARE = os.environ["NXRT_TEST_GPU"] == "hardware"


def minilm():
    feeds = models.minilm_feeds(*((8, 128) if IS_HARDWARE else (1, 12)))
    feeds["attention_mask"][-1, -3:] = 0
    return models.minilm(), [feeds, models.minilm_feeds(1, 3)]


def resnet50():
    return exported("resnet50"), [{"pixel_values": random(1, 3, 224, 224)}]


@pytest.mark.parametrize("load", [minilm, resnet50])
def test_a_whole_model(load):
    path, feed_sets = load()
    for device in reversed(cuda.devices()):
        session, [_] = planned(str(path), optimize=True, device_id=device.ordinal)
    for feeds in feed_sets:
        assert_close(session.run(None, feeds), on_ort(str(path), feeds))
