"""A strict emulator for PTX, on NumPy.

It runs the text that ptxas would get, and reports what a GPU would let pass in silence: races, deadlocks, reads of
unwritten shared memory, and accesses out of bounds. It shares no code with the compiler, or it would share its
mistakes.

    text -> parser -> decoder (with instructions/) -> Program -> scheduler, on the state in machine
"""

from .errors import EmulationError
from .host_memory import Memory
from .inline import evaluate_inline
from .launch import run
from .tensor_map import TensorMap
from .waivers import Waiver

__all__ = ["EmulationError", "Memory", "TensorMap", "Waiver", "evaluate_inline", "run"]
