"""A Griffe extension, with which the API reference shows what `help` shows.

Griffe reads source code. But a function that `takes` an options class gets its parameters, and
their help, only on import.
"""

import inspect
import re
from typing import Any

import griffe


class RuntimeSignatures(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any(decorator.callable_path.endswith("takes") for decorator in func.decorators):
            return
        function = griffe.dynamic_import(func.path)
        parameters = inspect.signature(function).parameters.values()
        func.parameters = griffe.Parameters(*map(_parameter, parameters))
        assert func.docstring
        func.docstring.value = inspect.getdoc(function) or ""


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    annotation = parameter.annotation
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        annotation=re.sub(r"(\w+\.)+", "", written),  # `Path` for `pathlib.Path`
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
