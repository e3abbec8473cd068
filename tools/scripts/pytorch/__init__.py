"""Models that the timing scripts run in PyTorch."""
