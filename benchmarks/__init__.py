import os

os.environ.setdefault("SCIPY_ARRAY_API", "1")  # scikit-learn reads it when SciPy is imported
