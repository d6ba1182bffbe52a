# Qualities 1 to 100.
degradation: jpeg
