"""Describes a public name as JSON, so that one release's surface can be compared with another's."""

import inspect
import pkgutil


def parameters(path):
    """Each parameter's name and kind, and its default if that is a plain value."""
    signature = inspect.signature(pkgutil.resolve_name(path))
    return [_described(parameter) for parameter in signature.parameters.values() if parameter.name != "self"]


def _described(parameter):
    described = {"name": parameter.name, "kind": parameter.kind.name}
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    described["optional"] = is_variadic or parameter.default is not parameter.empty
    if isinstance(parameter.default, str | int | float | None):
        described["default"] = parameter.default
    return described
