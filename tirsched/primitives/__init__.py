"""Pure rewrites, a family to a file. They propose programs, and the checker decides."""
