"""The built-in records, all made through the public `Intrinsic`.

Each module's `makers()` lists names, each with a function from that name to its record.
"""
