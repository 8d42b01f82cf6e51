"""Workloads, peers, timing and reports, shared by `pca-xp bench` and the benchmark suite."""
