"""From a Python function to tile IR.

`rewrite` turns the function's control flow into calls, and `tracing` then runs it on symbolic values, whose operations
append IR to the current `context.Trace`. Each layer imports only those below it, which pyproject.toml enforces:

    driver         tracing, inlining, hints, cleanup, rewrite, hooks
    control flow   expressions, statements, loops, branches, carrying, inspection, stacks
    tile.*         library, which also registers the operators and methods of a `Tile`
    guards         mutation, watching, guards, instrument, purity
    values         pytrees, schedules, arrays, checks, padding, ranges, operands, tiles
    base           context, arguments, source, locations
"""

from tiledsl.frontend.arguments import (
    ArrayArgument,
    Auto,
    Choice,
    ScalarArgument,
    annotated_description,
    constant_parameters,
    element_name,
)
from tiledsl.frontend.guards import Guards
from tiledsl.frontend.source import function_from_source, remember_source
from tiledsl.frontend.tracing import Traced, trace

__all__ = [
    "ArrayArgument",
    "Auto",
    "Choice",
    "Guards",
    "ScalarArgument",
    "Traced",
    "annotated_description",
    "constant_parameters",
    "element_name",
    "function_from_source",
    "remember_source",
    "trace",
]
