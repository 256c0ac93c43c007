"""The Python end of the engine: it builds the user's components, and calls them when the engine asks."""
