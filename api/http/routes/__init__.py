"""One module for each family of routes. Its `routers` are mounted by the app."""
