"""Requirements and pins, and the cached layers that install them over an environment."""
