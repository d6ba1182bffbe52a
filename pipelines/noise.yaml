# Gaussian noise, of sigma 1 to 50.
degradation: noise
