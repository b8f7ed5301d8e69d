"""The Triton kernels. Importing them imports Triton, so `triton_launch` does that on first use.

All tensors are contiguous, and offsets are 64-bit. An operand that is None is eliminated at compile time.
"""
