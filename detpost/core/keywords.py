"""The keywords of the public functions: visible to editors and `help`, and checked by name."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, get_args

from detpost.errors import DetpostError, FileError, UsageError, describe_os_error, suggestion
from detpost.settings import Settings

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def public(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Spell out `**options: Unpack[...]` in the signature, name a misspelt keyword's nearest, and wrap OSError."""
    signature, parameters = inspect.signature(function), []
    for parameter in signature.parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            parameters.append(parameter)
            continue
        for name, kind in get_args(parameter.annotation)[0].__annotations__.items():
            default = getattr(Settings, name, False if kind is bool else None)
            parameters.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=kind))
    known = [parameter.name for parameter in parameters if parameter.name != "self"]

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if (name := next((name for name in keywords if name not in known), None)) is not None:
            hint = suggestion(name, known) or f"; the options are {', '.join(known)}"
            raise UsageError(f"unknown option {name!r}{hint}")
        try:
            return function(*arguments, **keywords)
        except (DetpostError, BrokenPipeError):
            raise
        except OSError as error:
            raise FileError(describe_os_error(error)) from error

    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call
