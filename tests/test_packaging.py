"""The package works away from its checkout. The dependencies are borrowed from this environment."""

import graphlib
import shutil
import sys
import sysconfig
import venv

import grimp
import pytest

from tests.support.processes import ROOT

USE = """
    import pathlib, sys, rdzv, rendezvous
    for package in (rdzv, rendezvous):
        folder = pathlib.Path(package.__file__).parent
        assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
    with rdzv.join("job", size=1, endpoint=sys.argv[1]) as group:
        print(group.all_gather(rdzv.__version__))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.cases(quick=1)
def test_it_installs_and_runs(processes, tmp_path, route):
    def run(*command, **options):
        return processes.start(*command, **options).succeeds(150)

    source = tmp_path / "source"
    for name in ("client", "rendezvous"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    elif not shutil.which("git"):
        pytest.skip("git is not installed")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "source")):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"

    prefix = tmp_path / "environment"
    venv.create(prefix)
    site = sysconfig.get_path("purelib", vars={"base": str(prefix)})
    with open(f"{site}/borrowed.pth", "w") as borrowed:
        borrowed.write(sysconfig.get_path("purelib"))
    python = prefix / "bin/python"
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "-I", requirement)
    shutil.rmtree(source)

    assert run(prefix / "bin/rdzv", "run", "echo", "hello") == "hello\n"
    daemon = processes.server(command=[prefix / "bin/rdzv-server"])
    assert run(python, "-c", f"if True:{USE}", daemon.endpoint).startswith("['0.")


def test_no_import_cycle_passes_through_a_packages_own_file():
    """The contracts in .importlinter compare siblings, and so would miss one through an `__init__.py`."""
    graph = grimp.build_graph("rdzv", "rendezvous", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_import_rdzv_loads_only_the_standard_library_and_msgpack(processes):
    child = processes.python("""
        import sys
        before = set(sys.modules)
        import rdzv
        assert "asyncio" not in sys.modules
        rdzv.aio.join
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
        print(*sorted(name for name in loaded if "cython" not in name))
    """)
    assert child.succeeds() == "msgpack rdzv\n"
