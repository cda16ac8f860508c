"""Prints as JSON what this version offers under the given dotted names. Names that it lacks are left out."""

import inspect
import json
import pkgutil
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import click

# Signatures do not depend on these libraries, and no environment has all of them.
STUBBED_LIBRARIES = {"cuda", "dask", "distributed", "jax", "mpi4py", "nccl", "numpy", "torch", "xgboost"}


def stub_attribute(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {"__init__": lambda *args, **kwargs: None, "__module__": "stub"})


class StubImporter:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in STUBBED_LIBRARIES else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = stub_attribute


def parameters_of(thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


def attributes_of(cls):
    """Those of the class, and those that its `__init__` assigns, with their parameters."""
    found = {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith(("rdzv", "rendezvous"))):
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= {name: [] for name in re.findall(r"\bself\.(\w+)", inspect.getsource(init))}
        found |= {name: parameters_of(getattr(cls, name, None)) for name in vars(base)}
    return {name: parameters for name, parameters in found.items() if not name.startswith("_")}


def flags_of(command, path=""):
    """Each subcommand, and each spelling of each flag, as it follows the command's name."""
    yield path.strip()
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"{path} {flag}".strip() for flag in option.opts + option.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags_of(command.get_command(context, name), f"{path} {name}")


def describe(thing):
    if isinstance(thing, click.Command):
        return {"flags": list(flags_of(thing))}
    return {"parameters": parameters_of(thing), "attributes": attributes_of(thing) if inspect.isclass(thing) else {}}


sys.meta_path.insert(0, StubImporter())
described = {}
for name in sys.argv[1:]:
    try:
        thing = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        print(f"{name}: {error!r}", file=sys.stderr)
    else:
        described[name] = describe(thing)
print(json.dumps(described))
