"""Integer rounding."""


def cdiv(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return cdiv(number, multiple) * multiple


def size_class(size: int, bits: int = 6) -> int:
    """Rounded up to so many significant bits, which keeps the count of tiles that are no smaller than the step."""
    return round_up(size, 1 << max(size.bit_length() - bits, 0))
