"""The recipes of the weights that ship with jaxsure."""
