"""What a program can rely on, as plain data that two releases can be compared by."""

import inspect
import pkgutil
from dataclasses import fields, is_dataclass

from pydantic import BaseModel

from parallel_teams import cli


def resolve(name):
    """The object at a dotted name under `parallel_teams`, found as an import would find it."""
    return pkgutil.resolve_name(f"parallel_teams.{name}")


def arguments(function):
    """Each argument's name, kind and default. A default that is not a plain value is `...`."""

    def default(value):
        plain = isinstance(value, str | int | float | None) or value == ()
        return None if value is inspect.Parameter.empty else repr(value) if plain else "..."

    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in parameters]


def members(cls):
    """The public attributes that we define, and the arguments of those that are methods."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("parallel_teams")]
    names = {name for base in ours for name in vars(base)}
    names |= set(cls.model_fields) if issubclass(cls, BaseModel) else set()
    names |= {field.name for field in fields(cls)} if is_dataclass(cls) else set()
    return {
        name: arguments(value) if inspect.isfunction(value := getattr(cls, name, None)) else None
        for name in sorted(names)
        if not name.startswith(("_", "model_"))
    }


def flags():
    """Each command's positional arguments and options."""
    (commands,) = cli._parser()._subparsers._group_actions
    return {
        name: [
            word for action in parser._actions for word in action.option_strings or [action.dest]
        ]
        for name, parser in commands.choices.items()
    }
