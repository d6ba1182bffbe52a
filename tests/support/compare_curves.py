"""Fail unless two curve.csv files have the same scores: python compare_curves.py FIRST SECOND"""

import sys

import pandas as pd

# Devices order a network's float32 sums differently. One changed prediction in 1,000 exceeds this.
TOLERANCE = 5e-4

first, second = (pd.read_csv(path).select_dtypes("number") for path in sys.argv[1:])
print("Largest difference in each column:", (first - second).abs().max().to_string(), sep="\n")
pd.testing.assert_frame_equal(first, second, atol=TOLERANCE, rtol=0)
