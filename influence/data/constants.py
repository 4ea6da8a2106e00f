"""Constants that kernels (numba functions) in several modules use. Times are int64 ticks.

This file is part of every kernel's cache key: see `kernels.SHARED_SOURCES`.
"""

MAX_TIME = 2**63 - 1  # the time of an event that has not occurred
MIN_TIME = -(2**63)  # the time of an undated edge or attribute row
USER_MASK = 2**32 - 1  # the bit mask of the user index in a pair, which is `item << 32 | user`
LOG_STEP = 1 / 32  # the quantization step of the logarithms in the candidate index
