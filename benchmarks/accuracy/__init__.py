"""Whether the default and the classic presets make masks better. Run: python -m benchmarks.accuracy"""
