"""Reducer classes by name."""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from torch import nn

from vit.reducers.adaptive import AdaptiveMerger
from vit.reducers.atc import ATC
from vit.reducers.ats import ATS
from vit.reducers.avgpool import AveragePool
from vit.reducers.diffrate import DiffRate
from vit.reducers.evit import EViT
from vit.reducers.mctf import MCTF
from vit.reducers.patchmerger import FittedPatchMerger, PatchMerger
from vit.reducers.random_drop import RandomDrop
from vit.reducers.tofu import ToFu
from vit.reducers.tokenlearner import TokenLearner
from vit.reducers.tome import ToMe
from vit.reducers.topk import TopK
from vit.reducers.transforming import TokenTransforming
from vit.validation import SettingError, unknown

REDUCERS: dict[str, type[nn.Module]] = {
    "patchmerger": PatchMerger,
    "patchmerger_fitted": FittedPatchMerger,
    "avgpool": AveragePool,
    "random": RandomDrop,
    "topk": TopK,
    "tome": ToMe,
    "adaptive": AdaptiveMerger,
    "diffrate": DiffRate,
    "transforming": TokenTransforming,
    "mctf": MCTF,
    "tofu": ToFu,
    "evit": EViT,
    "atc": ATC,
    "ats": ATS,
    "tokenlearner": TokenLearner,
}

# Planning asks several times for each variant.
_signature = cache(inspect.signature)


class MissingReducer(SettingError):
    """Weights name a user's reducer, whose code the user has not supplied."""


def reducer_class(name: str) -> type[nn.Module]:
    """A built-in reducer, or the class that "my_module:MyReducer" names."""
    if name in REDUCERS:
        return REDUCERS[name]
    module_name, colon, class_name = name.partition(":")
    if not colon:
        raise SettingError(unknown("reducer", name, ["none", *REDUCERS, "my_module:MyReducer"]))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise SettingError(
            f"reducer {name!r}: cannot import {module_name} ({type(error).__name__}: {error})"
        ) from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise SettingError(f"reducer {name!r}: {module_name} has no nn.Module named {class_name}")
    return found


def init_parameters(name: str) -> Mapping[str, inspect.Parameter]:
    """The arguments that the named reducer is built with."""
    build: Callable[..., nn.Module] = reducer_class(name)
    return _signature(build).parameters


def is_supplied(name: str) -> bool:
    """Whether the user has supplied the code of a reducer that a stored file names.

    A file must not be able to run a module just by naming it. So the module must be imported
    already, or be on the user's path and define the class. Nothing is imported to find that out.
    """
    module, colon, class_name = name.partition(":")
    return not colon or module in sys.modules or _defines(module, class_name)


def require_supplied(name: str) -> None:
    if not is_supplied(name):
        module = name.partition(":")[0]
        file = module.replace(".", "/") + ".py"
        raise MissingReducer(
            f"these weights need the reducer {name}, and its code is not run unasked. Put the "
            f"folder that holds {file} on PYTHONPATH, or import {module} first."
        )


def _defines(module: str, class_name: str) -> bool:
    parts = module.split(".")
    is_foreign = parts[0] in sys.stdlib_module_names or "__main__" in parts
    if is_foreign or not all(map(str.isidentifier, parts)):
        return False
    spec = importlib.util.find_spec(parts[0])
    for part in parts[1:]:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return False
    try:
        nodes = list(ast.walk(ast.parse(Path(spec.origin).read_bytes())))
    except SyntaxError:
        return True  # Importing it runs nothing, and says what is wrong.
    names = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    names |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return class_name in names
