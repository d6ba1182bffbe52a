# Gaussian blur, of sigma 0.1 to 5.
degradation: blur
