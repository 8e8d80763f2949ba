"""Records ops on immutable values, and runs them on a server when a value is read."""
