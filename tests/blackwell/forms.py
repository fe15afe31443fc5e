"""Recording which of Blackwell's instruction forms and descriptor modes the emulator is given."""

import contextlib
import re
from unittest import mock

from tiledsl.sim import ptx
from tiledsl.sim.ptx.instructions import tcgen05_mma

_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e2m1": 0.5}
_OPCODE = re.compile(r"\b(?:tcgen05\.[\w.:]+|[\w.:]+\.(?:block_scale|cta_group::2)\b[\w.:]*)")


def opcodes(text):
    """As sets of modifiers, whose order is free, without the count of repetitions. Triton emits no fences."""
    found = (re.sub(r"\.x\d+\b", "", each) for each in _OPCODE.findall(re.sub(r"//.*|\.file.*", "", text)))
    return {("opcode", *sorted(each.split("."))) for each in found if not each.startswith("tcgen05.fence")}


@contextlib.contextmanager
def recorded():
    forms, (run, decoded, from_shared) = set(), (ptx.run, tcgen05_mma._decoded, tcgen05_mma._from_shared)

    def see_text(text, *args, **options):
        forms.update(opcodes(text))
        return run(text, *args, **options)

    def see_product(bits, kind, blocks, group_size):
        product = decoded(bits, kind, blocks, group_size)
        forms.update([("rows", product.m, blocks), *(("type", kind, each) for each in product.types)])
        forms.update(("scales", group_size, product.scale_type, byte) for byte in product.scale_bytes if group_size)
        return product

    def see_matrix(block, descriptor, rows, product, side, who):
        is_mn_major, size = product.is_mn_major[side], _BYTES.get(product.types[side], 1)
        forms.add(("swizzle", is_mn_major, tcgen05_mma._matrix(descriptor).span))
        forms.add(("major", side, is_mn_major, size))
        return from_shared(block, descriptor, rows, product, side, who)

    with (
        mock.patch.object(ptx, "run", see_text),
        mock.patch.multiple(tcgen05_mma, _decoded=see_product, _from_shared=see_matrix),
    ):
        yield forms
