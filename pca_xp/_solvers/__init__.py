"""Eigensolvers. They see the data only through a `CenteredMatrix`."""
