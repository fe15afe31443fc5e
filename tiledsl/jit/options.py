"""The options of `@tile.kernel` and `with_options`."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, error
from tiledsl.ir.phases import LOWERINGS
from tiledsl.runtime.interop import stream_handle
from tiledsl.targets import find_target

BACKENDS = ("interpreter", "scheduled", "emulator")


@dataclass(frozen=True)
class Options:
    arch: str | None = None
    """None means that of the arrays' GPU, or else the default."""
    backend: str = BACKENDS[0]
    """What runs host arrays."""
    debug: bool = False
    stream: Any = None
    """As it was given, which keeps it alive."""
    seed: int = 0
    """Decides how the CPU back ends interleave iterations, roles and warps."""
    constraints: Constraints = field(default_factory=Constraints)

    def merged(self, changes: Mapping[str, object]) -> Options:
        """These options with some changed. None puts an option back to its default."""
        own: dict[str, Any] = {}
        constraints: dict[str, Any] = {}
        for name, value in changes.items():
            if name in _CONSTRAINTS:
                constraints[name] = _CONSTRAINTS[name].default if value is None else _checked(name, value)
            elif name in _OWN:
                own[name] = _OWN[name] if value is None else _checked(name, value)
            else:
                close = difflib.get_close_matches(name, NAMES, 1)
                advice = f"did you mean `{close[0]}`?" if close else f"the options are {', '.join(NAMES)}"
                raise error(Code.OPTION, f"there is no option `{name}`", help=advice)
        return replace(self, constraints=replace(self.constraints, **constraints), **own)


_OWN = {option.name: option.default for option in fields(Options) if option.name != "constraints"}
_CONSTRAINTS = {constraint.name: constraint for constraint in fields(Constraints)}
NAMES = (*_OWN, *_CONSTRAINTS)


def _checked(name: str, value: Any) -> object:
    if name == "arch":
        if isinstance(value, str):
            return find_target(value).name
        wanted = 'a string such as "sm_90"'
    elif words := {"backend": BACKENDS, "launches": LOWERINGS}.get(name):
        if isinstance(value, str) and value in words:
            return value
        wanted = f"one of {', '.join(map(repr, words))}"
    elif name == "stream":
        if stream_handle(value) is not None:
            return value
        wanted = "a CUDA stream or its handle"
    elif name == "plan":
        from tiledsl import plans

        if isinstance(value, plans.Plan):
            # One that was edited in Python gets the checks that a file does.
            return plans.loads(plans.dumps(value))
        if isinstance(value, str | os.PathLike):
            return plans.load(value)
        wanted = "a plan, such as `compiled.plan`, or the path of a saved one"
    elif name == "cluster" and isinstance(value, tuple | list):
        if len(value) == 2:
            return tuple(_checked(name, [blocks] if isinstance(blocks, tuple | list) else blocks) for blocks in value)
        wanted = "an integer of at least 1, or a pair of them"
    elif name == "debug" or (name in _CONSTRAINTS and _CONSTRAINTS[name].type in (bool, bool | None)):
        if isinstance(value, bool):
            return value
        wanted = "True or False"
    else:
        least = 0 if name == "seed" else 1
        if hasattr(value, "__index__") and not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
        wanted = f"an integer of at least {least}"
    raise error(Code.OPTION, f"the option `{name}` must be {wanted}, found {value!r}")
