"""scikit-learn's estimator protocol, without importing scikit-learn, which takes a second."""

import copy
import inspect
import sys
from typing import Any, Self

from pca_xp._estimator.dataframes import OUTPUT_FORMATS


class Transformer:
    """Parameters are the arguments of `__init__`, stored unchanged under their own names."""

    _output_format: str | None = None

    @classmethod
    def _get_defaults(cls) -> dict[str, Any]:
        return {name: p.default for name, p in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, by name."""
        return {name: getattr(self, name) for name in self._get_defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change parameters, which the next fit validates. An unknown name raises ValueError."""
        if unknown := params.keys() - self._get_defaults().keys():
            raise ValueError(
                f"Invalid parameter {min(unknown)!r} for {type(self).__name__}. "
                f"Its parameters are {', '.join(self._get_defaults())}."
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Return scores as a "pandas", "polars" or "pyarrow" table, or by "default" as an array."""
        if transform is not None:
            if transform not in OUTPUT_FORMATS:
                raise ValueError(
                    f"transform must be one of {', '.join(OUTPUT_FORMATS)}; got {transform!r}."
                )
            self._output_format = transform
        return self

    def _get_output_format(self) -> str:
        if self._output_format:
            return self._output_format
        sklearn = sys.modules.get("sklearn")
        return sklearn.get_config()["transform_output"] if sklearn else "default"

    def __repr__(self) -> str:
        defaults = self._get_defaults()
        changed = [
            f"{k}={v!r}" for k, v in self.get_params().items() if repr(v) != repr(defaults[k])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_clone__(self) -> Self:
        clone = type(self)(**copy.deepcopy(self.get_params()))
        return clone.set_output(transform=self._output_format)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True),
        )
