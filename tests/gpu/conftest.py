"""Each test runs on NCCL where there is a GPU or the stand-in, and most also on gloo anywhere."""

import os

import pytest

from tests.support.programs import need_gpus

# NCCL refuses two ranks on one GPU of one host. So each worker claims a host of its own, and they talk over loopback.
ONE_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",  # from 2.30 on
    "NCCL_DEBUG": "WARN",
}


@pytest.fixture(autouse=True)
def folder_of_the_stand_in(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path_factory.mktemp("messages")))


@pytest.fixture
def nccl(monkeypatch):
    need_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
    for name, value in ONE_GPU.items():
        monkeypatch.setenv(name, value)
    return "nccl"


@pytest.fixture(params=[pytest.param("gloo", marks=pytest.mark.long), pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request):
    return request.getfixturevalue("nccl") if request.param == "nccl" else "gloo"
