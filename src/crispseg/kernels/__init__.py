"""Numba kernels: the only package that depends on Numba and on SIMD vector layouts."""
