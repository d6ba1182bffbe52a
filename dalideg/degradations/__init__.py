"""The degradation registry, level tables, chains and mixtures, training methods, and plans."""
