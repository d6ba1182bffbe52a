"""Studies: a grid of runs, trained, swept and reported."""
