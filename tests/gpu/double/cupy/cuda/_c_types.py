"""The conversions that Cython applies to arguments."""

import operator


def _integer_type(lowest, highest):
    def convert(value):
        value = operator.index(value)
        if not lowest <= value <= highest:
            raise OverflowError(f"{value} does not fit the C type")
        return value

    return convert


c_char = _integer_type(-(2**7), 2**7 - 1)
c_int = _integer_type(-(2**31), 2**31 - 1)
intptr_t = _integer_type(-(2**63), 2**63 - 1)
size_t = _integer_type(0, 2**64 - 1)
