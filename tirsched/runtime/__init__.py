"""Calling, linking and exporting kernels. `native/` has the C that a library carries."""
