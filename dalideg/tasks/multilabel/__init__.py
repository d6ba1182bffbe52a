"""Multi-label classification: training and scoring."""
