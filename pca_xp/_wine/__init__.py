"""The wine table: 13 chemical measurements of 178 wines from three cultivars.

By M. Forina et al., Institute of Pharmaceutical and Food Analysis and Technologies, Genoa.
Published in the UCI Machine Learning Repository; these values are scikit-learn's copy.
"""

from importlib import resources
from typing import NamedTuple

import numpy as np

from pca_xp._core.dtype_limits import HostArray


class WineDataset(NamedTuple):
    data: HostArray  # (178, 13)
    cultivar: HostArray  # (178,), with the values 1, 2 and 3
    feature_names: list[str]


def load_wine() -> WineDataset:
    header, *lines = (resources.files(__name__) / "wine.csv").read_text("utf-8").splitlines()
    table = np.loadtxt(lines, delimiter=",")
    return WineDataset(
        data=table[:, 1:], cultivar=table[:, 0].astype(int), feature_names=header.split(",")[1:]
    )
