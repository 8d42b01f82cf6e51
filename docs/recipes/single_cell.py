"""Store a PCA of the highly variable genes in an AnnData object. Requires `scanpy`."""

import numpy as np
import scanpy

from pca_xp import PCA

adata = scanpy.datasets.pbmc68k_reduced().raw.to_adata()  # sparse, log-normalized expression
scanpy.pp.highly_variable_genes(adata, n_top_genes=300)
gene_mask = adata.var["highly_variable"].to_numpy()

pca = PCA(30)
adata.obsm["X_pca"] = pca.fit_transform(adata.X[:, gene_mask])  # the matrix stays sparse
adata.varm["PCs"] = np.zeros((adata.n_vars, pca.n_components_), pca.components_.dtype)
adata.varm["PCs"][gene_mask] = pca.components_.T  # the other genes have a loading of 0
adata.uns["pca"] = {
    "variance": pca.explained_variance_,
    "variance_ratio": pca.explained_variance_ratio_,
}

reference = adata.copy()
scanpy.pp.pca(reference, 30, mask=gene_mask)
np.testing.assert_allclose(pca.explained_variance_, reference.uns["pca"]["variance"], rtol=1e-4)
print(adata.shape, f"{pca.explained_variance_ratio_.sum():.0%} of the variance")
