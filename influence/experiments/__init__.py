"""Many runs at once: the backtest and the paper's tables."""
