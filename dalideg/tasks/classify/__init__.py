"""Classification: training, scoring, and matching classes to model outputs."""
