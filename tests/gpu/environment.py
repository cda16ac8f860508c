"""Makes the environment of `make test-gpu`:  python -m tests.gpu.environment FOLDER BACKEND WHEELS

It sees all that this Python has, PyTorch above all, and adds only what is missing. It changes nothing outside FOLDER.
"""

import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path


def describe_machine(backend):
    try:
        import torch
    except ImportError:
        sys.exit(f"{sys.executable} has no PyTorch: name one that has, as in make test-gpu PYTHON=/opt/bin/python")
    found = f"Python {sys.version.split()[0]}, PyTorch {torch.__version__}"
    if backend == "gloo":
        return found
    if not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        sys.exit(f"{found} finds no GPU, or has no NCCL. To try the tests on a CPU: make test-gpu BACKEND=gloo")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.get_device_name()}, {found}, CUDA {torch.version.cuda}, NCCL {nccl}"


def make_environment(folder, wheels):
    venv.create(folder, clear=True, symlinks=True, with_pip=find_spec("pip") is None)
    own_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    inherited = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    # Last by name, so that this checkout comes before any rdzv that is installed there.
    (own_packages / "zz_inherited.pth").write_text("".join(f"import site; site.addsitedir({p!r})\n" for p in inherited))
    for libraries in [Path(p, "nvidia") for p in inherited if Path(p, "nvidia").is_dir()][:1]:
        (own_packages / "nvidia").symlink_to(libraries)  # nccl4py and CuPy look for these only in an environment's own
    source = ["--no-index", "--find-links", wheels] if Path(wheels).is_dir() else ["--retries", "1"]
    pip = [Path(folder, "bin/python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.run([*pip, *source, "--editable", ".[test-gpu]"]).returncode:
        sys.exit(f"With no network, run make wheels for this Python on a machine that has one, and bring {wheels}/.")


if __name__ == "__main__":
    folder, backend, wheels = sys.argv[1:]
    print(describe_machine(backend), flush=True)
    make_environment(folder, wheels)
    subprocess.run([Path(folder, "bin/python"), "-c", "import nccl.core"], check=True)  # or its tests would be skipped
