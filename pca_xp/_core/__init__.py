"""Errors, options, tolerances and the fit report. Nothing here depends on an array's library."""
