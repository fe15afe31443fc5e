"""`python -m tests.peers [NAME ...]` compiles the peers, and checks those that are named on the GPU."""

import subprocess
import sys
from pathlib import Path

from tests.peers.cases import CASES
from tests.peers.checks import compile_all, is_right

folder = Path(__file__).parents[2] / ".pytest_cache/d/peers"
folder.mkdir(parents=True, exist_ok=True)
try:
    peers = compile_all(folder)
except subprocess.CalledProcessError:
    sys.exit("No Triton here can compile the peers: run `make triton`.")
if wrong := [name for name in sys.argv[1:] if not is_right(CASES[name], peers[name], on_gpu=True)]:
    sys.exit(f"Wrong results from {', '.join(wrong)}.")
