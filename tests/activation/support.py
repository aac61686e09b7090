"""A model, a made-up package that runs it, and a way to start `nxrt exec`."""

import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime as ort

import nxrt
from tests.abi.process import ROOT, without_noise
from tests.support import parse

NXRT, CPU, AZURE = nxrt.get_ep_name(), "CPUExecutionProvider", "AzureExecutionProvider"
MODEL = parse("g (float[N] x) => (float[N] y) { a = Neg(x) \n y = Relu(a) }").SerializeToString()
FEEDS, ANSWER = {"x": np.float32([1, -2])}, [0, 2]


def recording():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def runners(session):
    """Checks the answer of a session with `recording` options. Gives who ran its nodes."""
    assert session.run(None, FEEDS)[0].tolist() == ANSWER
    return {part.ep_name for part in session.get_provider_graph_assignment_info()}


def new_session_runners():
    return runners(ort.InferenceSession(MODEL, recording(), [CPU]))


def exec_command(*words, python=sys.executable):
    return [str(word) for word in (python, "-m", "nxrt", "exec", *words)]


def run(command, status=0, cwd=ROOT, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    done.stderr = without_noise(done.stderr)
    return done


def report_rows(text):
    """For each model in the report: its share in per cent, its nodes on nxrt, and its sessions."""
    row = r"^ *(\d+)% +(?:([\d,]+) of [\d,]+|-) +\d+\.\d\d s +(\d+)  (.*)$"
    return {
        model: (int(share), int(claimed.replace(",", "") or 0), int(sessions))
        for share, claimed, sessions, model in re.findall(row, text, re.MULTILINE)
    }
