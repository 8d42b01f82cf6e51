"""From a source or its statistics to a `Model`. `pipeline.py` is the only fit path."""
