"""Programs from TVM's functions, and TVM's functions from programs."""
