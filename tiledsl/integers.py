"""Integer rounding."""


def cdiv(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return cdiv(number, multiple) * multiple
