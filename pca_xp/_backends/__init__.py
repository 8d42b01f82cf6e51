"""The only package that selects by array library or device."""
