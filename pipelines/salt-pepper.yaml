# Densities 0.01 to 0.25.
degradation: salt-pepper
