"""Attention: the rewrite that finds it, and the operators that run it."""
