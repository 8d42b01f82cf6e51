"""Compute the EOFs of sea surface temperature. Requires `xarray`, and `eofs` for its data."""

import numpy as np
import xarray as xr
from eofs.examples import example_data_path

from pca_xp import PCA

field = xr.load_dataset(example_data_path("sst_ndjfm_anom.nc"))["sst"]  # time, latitude, longitude

# The area of a cell is proportional to cos(latitude), and its variance must count by that area.
weights = np.sqrt(np.cos(np.deg2rad(field["latitude"])).clip(0))
cells = (field * weights).stack(cell=["latitude", "longitude"]).transpose("time", "cell")
ocean = cells.dropna("cell")  # land is NaN

pca = PCA(3).fit(ocean)
scores = xr.DataArray(pca.transform(ocean), {"time": field["time"]}, ["time", "mode"])
patterns = xr.DataArray(pca.components_, {"cell": ocean["cell"]}, ["mode", "cell"])
maps = patterns.unstack("cell").reindex_like(field.isel(time=0))  # with NaN on land again
print(ocean.shape, dict(maps.sizes), pca.explained_variance_ratio_.round(3))
