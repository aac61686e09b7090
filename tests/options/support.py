"""The ways to open a model on nxrt, and to see what memory the process holds."""

import onnx
import onnxruntime as ort
import pytest

import nxrt
from nxrt.system.memory import resident_bytes
from tests.support import ORT_RELEASE, session_options


def source_of(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def by_devices(model, options):
    nxrt.register()
    devices = [each for each in ort.get_ep_devices() if each.ep_name == nxrt.get_ep_name()]
    options.add_provider_for_devices(devices, {"claim": "all"})
    return ort.InferenceSession(source_of(model), options, enable_fallback=0)


def by_name(model, options):
    nxrt.register()
    providers = [(nxrt.get_ep_name(), {"claim": "all"})]
    return ort.InferenceSession(source_of(model), options, providers, enable_fallback=0)


def by_session(model, options):
    return nxrt.session(model, options, claim="all")


def plain(model, options):
    return ort.InferenceSession(source_of(model), options, ["CPUExecutionProvider"])


names_plugins = pytest.mark.skipif(ORT_RELEASE < 25, reason="ORT 1.24 finds no plugin by its name")
every_route = pytest.mark.parametrize(
    "route", [by_session, by_devices, pytest.param(by_name, marks=names_plugins)]
)


def configured(entries=(), **fields):
    options = session_options()
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def resident_mib():
    return resident_bytes() / 2**20
