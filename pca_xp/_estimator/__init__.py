"""The public objects: their state, argument conversion and stored formats. No mathematics."""


def __getattr__(name: str) -> object:
    # `pickle.load` looks this name up for an estimator that release 0.1.0 stored.
    if name == "PCA":
        raise ImportError(
            "This pickle was written by pca-xp 0.1.0. Read it with "
            "pca_xp.migrations.load_pickle(path), and store it again."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
