"""Decoding stored mask values to class ids.

`codes` reads one integer per pixel, `histogram` counts them over a set of masks, `encoding` infers their meaning, and
`decoder` applies the result to each mask.
"""
