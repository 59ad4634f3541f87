"""Every case. A new op needs one in `BASIC`; `HARD` holds further inputs for the same ops."""

from xlaops._catalogue import indexing_cases, pooling_cases, sparse_cases

BASIC = [*indexing_cases.BASIC, *pooling_cases.BASIC, *sparse_cases.BASIC]
HARD = [*indexing_cases.HARD, *pooling_cases.HARD, *sparse_cases.HARD]
CASES = [*BASIC, *HARD]
SPLIT = pooling_cases.SPLIT  # Run only where there are several devices.
# Run with each method that they can reach.
METHODS = [*indexing_cases.METHODS, *pooling_cases.METHODS, *sparse_cases.METHODS]
