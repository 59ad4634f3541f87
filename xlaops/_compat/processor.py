"""What differs among CPUs. It decides only which method is quicker, never which is correct."""

import os
import sys

from numpy._core._multiarray_umath import __cpu_features__ as _FEATURES

WIDE_VECTORS = _FEATURES.get("AVX512F", False)  # 16 float32 numbers in a register of XLA's matrix products.
BFLOAT16_PRODUCTS = _FEATURES.get("AVX512BF16", False)  # Others take longer than for float32.
SEVERAL_CORES = (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()) != 1
