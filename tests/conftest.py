"""Fixtures that need only the library. Those that start a service are in service/conftest.py."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.network import export, trained
from flatness.machine import collect_rarely
from tests.material import SHARED, TEST_DATA

collect_rarely()
if os.environ.get("PYTEST_XDIST_WORKER"):  # each has one core, and so do the services that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ["FLATNESS_STRICT"] = "1"  # a fallback raises, here and in every process that a test starts


def pytest_collection_modifyitems(items):
    gc.freeze()
    missing = {
        "shared": not SHARED.is_dir() and f"{SHARED} is absent",
        "gpu": not torch.cuda.is_available() and "no GPU",
    }
    for item in items:
        for marker, reason in missing.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("FLATNESS_") and name != "FLATNESS_STRICT"]:
        monkeypatch.delenv(name)
    for name in ("CACHE", "DATA", "BASELINE"):
        monkeypatch.setenv(f"FLATNESS_{name}_DIR", str(tmp_path / name.lower()))


@pytest.fixture
def fallbacks_allowed(monkeypatch):
    monkeypatch.delenv("FLATNESS_STRICT")


@pytest.fixture(scope="session")
def early(tmp_path_factory) -> Path:
    return export(30, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def late(early) -> Path:
    return export(100, early.parent)


@pytest.fixture
def network():
    return trained(100)


@pytest.fixture(scope="session")
def fashion():
    with np.load(TEST_DATA) as arrays:
        return arrays["x"], arrays["y"]
