"""Runs the Triton target's kernels. Triton is optional, so only some of these modules import it."""
