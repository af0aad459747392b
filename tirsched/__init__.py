"""A schedule language for tensor programs in which a schedule cannot change the answer."""
