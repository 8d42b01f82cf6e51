"""The frozen result of a fit, and everything that is computed from it."""
