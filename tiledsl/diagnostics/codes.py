"""The stable code of each kind of diagnostic. E is an error, W a warning and A advice on speed."""

from enum import StrEnum


class Code(StrEnum):
    # Reading a kernel
    SYNTAX = "E0101"
    UNKNOWN_NAME = "E0102"
    FORMAT_VERSION = "E0103"
    NO_SOURCE = "E0104"
    UNSUPPORTED_PYTHON = "E0105"
    PYTHON_EXCEPTION = "E0106"
    NOT_CONSTANT = "E0107"
    UNASSIGNED = "E0108"
    CARRIED_TYPE = "E0109"
    MUTATION = "E0110"

    # Types and structure
    DTYPE = "E0201"
    SHAPE = "E0202"
    OPERANDS = "E0203"
    INDEX = "E0204"
    STRUCTURE = "E0205"
    LAYOUT = "E0206"

    # Resources
    SHARED_MEMORY = "E0301"
    REGISTERS = "E0302"
    WARPS = "E0303"
    LIMIT = "E0304"
    CONSTRAINTS = "E0305"
    TENSOR_MEMORY = "E0306"

    # Protocol
    PROTOCOL = "E0401"
    DEADLOCK = "E0402"
    RACE = "E0403"
    UNWRITTEN = "E0404"
    OWNERSHIP = "E0405"
    UNPROVED = "W0406"
    PADDING = "W0407"

    # Calling and running
    ARGUMENTS = "E0501"
    SIGNATURE = "E0502"
    OPTION = "E0503"
    ARCHITECTURE = "E0504"
    ASSERTION = "E0505"
    OVERLAP = "E0506"
    DEVICE = "E0507"
    OUT_OF_BOUNDS = "E0508"
    TARGET = "E0509"
    RECOMPILES = "W0510"

    # Tools
    NO_DRIVER = "E0601"
    DRIVER = "E0602"
    ASSEMBLER = "E0603"
    EMULATOR = "E0604"
    INTERNAL = "E0699"

    # Advice
    SLOW_COPY = "A0701"
    SLOW_DOT = "A0702"
    CONVERSION = "A0703"
    SPILL = "A0704"
    SERIALISED = "A0705"
    NOT_PIPELINED = "A0706"
    SERIAL_LOOP = "A0707"
    UNCOALESCED = "A0708"
    OCCUPANCY = "A0709"
    COSTLY_MATHS = "A0710"
    IDLE_SMS = "A0711"
    SECOND_PASS = "A0712"
    PADDED_TILES = "A0713"
