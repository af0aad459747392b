"""Rewrites that are exact over the reals. The rules of `checker/algebra` decide each one."""
