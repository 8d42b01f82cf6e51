"""Sources of dense, sparse and Dask data, their statistics, and the matrix that solvers see."""
