"""Shrink embeddings for cosine search, and export the result.

Requires `sentence-transformers`, `faiss-cpu`, `onnxscript` and `onnxruntime`.
"""

import pydoc_data.topics

import faiss
import onnxruntime
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize
from torch.nn.functional import normalize
from torch.testing import assert_close

import pca_xp.nn

# The corpus is Python's language reference, which requires no download.
corpus = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
sentences = sorted({s for s in corpus.split(". ") if 40 < len(s) < 200})
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
embeddings = torch.tensor(model.encode(sentences))
is_query = torch.arange(len(embeddings)) % 10 == 0
queries, documents = embeddings[is_query], embeddings[~is_query]


def find_neighbors(transform):
    return (normalize(transform(queries)) @ normalize(transform(documents)).T).topk(10).indices


# Compare the settings by how many of the ten nearest neighbors they keep.
expected = find_neighbors(torch.nn.Identity())
for options in {}, {"whiten": True}, {"center": False}:
    layer = pca_xp.nn.PCA(384, 256, **options).fit(documents)
    for size in 64, 128, 256:
        found = find_neighbors(layer.truncate_components(size))
        recall = (found[:, :, None] == expected[:, None]).any(2).float().mean()
        print(f"{options}, {size} dimensions: recall@10 {recall:.2f}")

layer = pca_xp.nn.PCA(384, 128, center=False).fit(documents).eval()
linear, reduced = layer.to_linear().requires_grad_(False), normalize(layer(embeddings))

# sentence-transformers. Dense applies tanh unless it is given another activation function.
dense = Dense(384, 128, activation_function=torch.nn.Identity())
dense.linear.load_state_dict(linear.state_dict())
SentenceTransformer(modules=[*model, dense, Normalize()]).save("minilm-128")
assert_close(torch.tensor(SentenceTransformer("minilm-128").encode(sentences[:8])), reduced[:8])

# faiss. The index takes embeddings of 384 dimensions, and stores 128.
transform = faiss.LinearTransform(384, 128, True)
faiss.copy_array_to_vector(linear.weight.numpy().ravel(), transform.A)
faiss.copy_array_to_vector(linear.bias.numpy(), transform.b)
transform.is_trained = True
index = faiss.IndexPreTransform(faiss.NormalizationTransform(128), faiss.IndexFlatIP(128))
index.prepend_transform(transform)
index.add(documents.numpy())
faiss.write_index(index, "minilm-128.faiss")
similarities, _ = faiss.read_index("minilm-128.faiss").search(queries.numpy(), 10)
assert_close(torch.tensor(similarities), (reduced[is_query] @ reduced[~is_query].T).topk(10).values)

# ONNX, for any batch size. The graph returns the scores, which the caller normalizes.
torch.onnx.export(layer, (queries,), "pca-128.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
(scores,) = onnxruntime.InferenceSession("pca-128.onnx").run(None, {"x": embeddings.numpy()})
assert_close(normalize(torch.tensor(scores)), reduced)
