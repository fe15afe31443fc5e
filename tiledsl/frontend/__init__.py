"""From a Python function to tile IR.

`rewrite` turns the function's control flow into calls of `frames`, and `tracing` then runs it on symbolic values
(`tiles`, `arrays`, `ranges`), whose operations append IR to the current `context.Trace`. The functions that users call
as `tile.*` are in `library`.
"""

from tiledsl.frontend.arguments import (
    ArrayArgument,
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
