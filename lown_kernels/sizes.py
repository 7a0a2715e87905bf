"""Arithmetic on sizes, for launches and for padding."""

MAX_HEAD_DIM = 128  # the widest head that `attend` takes


def next_power_of_2(number: int) -> int:
    """Return the smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()
