"""One PCA for each of several modules of a model, collected by forward hooks."""

import fnmatch
import functools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils.module_tracker import ModuleTracker

from pca_xp._backends.registry import get_backend
from pca_xp._core.entry import entry_point, get_lock, wrap_public_members
from pca_xp._core.errors import InvalidStateError
from pca_xp._data.statistics import SufficientStatistics
from pca_xp._estimator.pca import PCA, create_estimator
from pca_xp._fit.planner import create_options, validate_stream_options
from pca_xp._fit.state import FitState
from pca_xp._fit.stream import StatisticsAccumulator, revalidate_budget
from pca_xp._storage.records import decode_stream
from pca_xp.distributed import gather_objects, get_rank_among_several, merge_streams
from pca_xp.nn._batches import validate_mask_values
from pca_xp.nn._buffers import encode_stream_entries, select_stream_entries
from pca_xp.nn._streams import ActivationStream, is_read_deferred

_STATE_VERSION = 1
_METADATA_KEY = "collector_metadata"
_MODULE_TRACKER = ModuleTracker()  # never entered; it only tells whether a backward pass is running


@wrap_public_members
class ActivationCollector:
    """Fit a PCA to the activations of each selected module, in one pass over the data.

    Inside a `with` block, every forward pass adds its activations. The hooks keep no graph, never
    synchronize with a CUDA device, and are removed on any exit. The block can be entered again.
    Within it, functions compiled by `torch.compile` run eagerly, because a graph that was compiled
    earlier would skip the hooks.

    The collector holds a float64 matrix of d × d for each module, and one buffer for all modules
    of at most 32 MiB on a CPU and 256 MiB on a GPU.

    Parameters
    ----------
    model : torch.nn.Module
        The model, which may be compiled.
    patterns : str or iterable of str
        `fnmatch` patterns for the names in `model.named_modules()`. `*` also matches dots.
    n_components : int, float, "mle" or None, default None
        As in `pca_xp.PCA`. A variance ratio may give each module a different count.
    capture : "output" or "input", default "output"
        Which activation of each module is fitted. Of a tuple, list or mapping, and of several
        arguments, it is the first tensor.
    dim : int, default -1
        The axis of the features, whose length d is inferred. Every other axis counts as samples.
    device : str, torch.device or None, default None
        The device of the statistics and the fits. None is the device of each module's activations.
    **options
        Other parameters of `pca_xp.PCA` that a stream permits, such as `whiten` and `standardize`.

    Raises
    ------
    ValueError
        If a pattern matches no module, or a parameter is invalid. A forward pass raises it for an
        activation whose type or shape does not fit, and names the module.

    Examples
    --------
    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    >>> with ActivationCollector(model, ["0", "1"], n_components=2) as collector:
    ...     for batch in torch.randn(5, 20, 8):
    ...         _ = model(batch)
    >>> {name: tuple(pca.components_.shape) for name, pca in collector.compute_fits().items()}
    {'0': (2, 16), '1': (2, 4)}
    """

    def __init__(
        self,
        model: torch.nn.Module,
        patterns: str | Iterable[str],
        n_components: int | float | str | None = None,
        *,
        capture: str = "output",
        dim: int = -1,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model is of type {type(model).__name__}. Pass a torch.nn.Module.")
        if capture not in ("output", "input"):
            raise ValueError(f"capture must be 'output' or 'input'; got {capture!r}.")
        if not isinstance(dim, int):
            raise ValueError(f"dim must be an integer; got {dim!r}.")
        self._parameters = PCA(n_components, **options).get_params()
        self._options = create_options(self._parameters)
        validate_stream_options(self._options)
        modules = {_remove_compile_prefix(name): module for name, module in model.named_modules()}
        self._patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        self._modules = {name: modules[name] for name in _match_names(modules, self._patterns)}
        self._capture, self._dim = capture, dim
        self._backend = None if device is None else get_backend(torch.empty(0, device=device))
        self._streams = {name: self._create_stream() for name in self._modules}
        self._mask: torch.Tensor | None = None
        # By device: an entry of any mask that is neither 0 nor 1, or else 0.
        self._invalid_mask_entries: dict[torch.device, torch.Tensor] = {}
        self._hooks: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise InvalidStateError("This collector is already active. Leave its with block first.")
        with ExitStack() as hooks:
            if "torch._dynamo" in sys.modules:  # otherwise nothing has been compiled
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self._modules.items():
                register = (
                    module.register_forward_pre_hook
                    if self._capture == "input"
                    else module.register_forward_hook
                )
                hook = functools.partial(self._add_activation, name)
                hooks.enter_context(register(hook, with_kwargs=True))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        hooks, self._hooks, self._mask = self._hooks, None, None
        if hooks is not None:
            hooks.close()

    def set_mask(self, mask: Any) -> None:
        """Select the samples of later forward passes, until the next call or the end of the block.

        Parameters
        ----------
        mask : tensor, array or None
            True or 1 for each sample to keep, and False or 0 for padding, which may hold anything.
            It has the shape of the activations without `dim`, as an `attention_mask` does. It also
            applies to activations whose sample axes are flattened into one. None keeps all samples.

        Raises
        ------
        ValueError
            If `mask` has another value. For a mask on a GPU, `compute_fits` raises this error.
        """
        if mask is None:
            self._mask = None
            return
        mask = mask.detach() if isinstance(mask, torch.Tensor) else torch.tensor(mask)
        if not is_read_deferred(get_backend(mask)):
            validate_mask_values(mask)
        elif mask.dtype != torch.bool and mask.numel():
            invalid_entries = mask.where(mask != 1, 0).flatten().double()
            entry = invalid_entries.gather(0, invalid_entries.abs().argmax(0, keepdim=True))
            earlier = self._invalid_mask_entries.get(mask.device, entry)
            self._invalid_mask_entries[mask.device] = earlier.where(earlier != 0, entry)
        self._mask = mask != 0

    def compute_fits(
        self, patterns: str | Iterable[str] = "*", *, process_group: Any = None
    ) -> dict[str, PCA]:
        """Decompose the activations so far. The collector keeps its statistics and can continue.

        Parameters
        ----------
        patterns : str or iterable of str, default "*"
            Which of the collected modules to fit, for example to omit one that has raised an error.
        process_group : torch.distributed.ProcessGroup or None, default None
            With a group, every rank must call this method, and gets the fits of the rows of all
            ranks. None fits the rows of this process alone.

        Returns
        -------
        dict of str to pca_xp.PCA
            A fitted estimator for each module name, in the order of `named_modules()`, with the
            dtype that `PCA.fit` would give. A module that has not run is omitted if only a wildcard
            selected it.

        Raises
        ------
        ValueError
            If a module has non-finite activations or too few samples. The message names the module.
        """
        fits = {}
        with get_lock(self):
            names = _match_names(self._streams, patterns)
            feature_counts = {name: self._streams[name].feature_count for name in names}
            if process_group is not None:
                feature_counts = _gather_feature_counts(feature_counts, process_group)
            has_any_run = any(feature_counts.values())
            for name, feature_count in feature_counts.items():
                # A wildcard also matches modules whose weights are used without calling them.
                is_required = name in self._patterns or self._streams[name].error_message
                if has_any_run and not (feature_count or is_required):
                    continue
                with _name_module_in_errors(name):
                    state = self._fit_module(name, feature_count, process_group)
                fits[name] = create_estimator(state)
        return fits

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the statistics of this process, from which `load_state_dict` resumes.

        Returns
        -------
        dict of str to torch.Tensor
            New CPU tensors, which contain no activations. They load with `weights_only=True`.
        """
        state: dict[str, torch.Tensor] = {}
        error_messages = {}
        with get_lock(self):
            for name, stream in self._streams.items():
                error_messages[name] = stream.error_message
                if not stream.feature_count:
                    continue
                try:
                    entries = encode_stream_entries(self._read_stream(name, stream.feature_count))
                    state |= {f"{name}.{key}": tensor for key, tensor in entries.items()}
                except ValueError as error:  # which must not cost the other modules their rows
                    error_messages[name] = str(error)
        stored_names = {key.rpartition(".")[0] for key in state}
        metadata = self._get_settings() | {"errors": error_messages, "stored": sorted(stored_names)}
        text = list(json.dumps(metadata).encode())
        return state | {_METADATA_KEY: torch.tensor(text, dtype=torch.uint8, device="cpu")}

    def load_state_dict(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Replace the statistics by those of an earlier collector.

        Parameters
        ----------
        state_dict : mapping of str to torch.Tensor
            The result of `state_dict()` for the same modules, `capture` and `dim`. With several
            ranks, each loads the state that it has saved.

        Raises
        ------
        ValueError
            If the state is damaged or has other settings. The collector then does not change.
        """
        try:
            metadata = json.loads(bytes(state_dict[_METADATA_KEY].tolist()))
            for key, value in self._get_settings().items():
                if metadata[key] != value:
                    raise ValueError(f"it has {key}={metadata[key]!r}, not {value!r}")
            streams = {name: self._create_stream() for name in self._modules}
            for name in metadata["stored"]:
                own = {k: x for k, x in state_dict.items() if k.rpartition(".")[0] == name}
                entries = select_stream_entries({k[len(name) + 1 :]: x for k, x in own.items()})
                arrays = {key: tensor.numpy(force=True) for key, tensor in entries.items()}
                backend = self._backend or get_backend(torch.empty(0, device="cpu"))
                streams[name] = self._create_stream(decode_stream(arrays, backend, None))
            for name, stream in streams.items():
                stream.error_message = metadata["errors"][name]
        except (KeyError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"This collector cannot load the state: {cause}.") from error
        with get_lock(self):
            self._streams, self._invalid_mask_entries = streams, {}

    @entry_point
    def _add_activation(self, name: str, _: Any, args: Any, kwargs: Any, *outputs: Any) -> None:
        if _MODULE_TRACKER.is_bw:  # gradient checkpointing repeats the forward pass
            return
        with get_lock(self), _name_module_in_errors(name):
            activation = _find_first_tensor(outputs or (args, kwargs))
            if activation is None or not activation.is_floating_point():
                kind = "no tensor" if activation is None else f"a tensor of {activation.dtype}"
                raise ValueError(
                    f"Its {self._capture} has {kind}, but a floating tensor is required. Select "
                    "another module."
                )
            stream, backend = self._streams[name], get_backend(activation)
            with backend.enforce_full_precision():
                rows, mask = self._flatten_samples(activation.detach(), stream.feature_count)
                # The fullest share of the buffer gives the longest, and so the fastest, product.
                streams = self._streams.values()
                max_bytes = backend.cost_model.stream_buffer_bytes - rows.nbytes
                is_buffered = 3 * rows.nbytes <= max_bytes
                while is_buffered and sum(s.buffered_bytes for s in streams) > max_bytes:
                    max(streams, key=lambda s: s.buffered_bytes).flush_buffer()
                stream.add_rows(rows, mask, is_buffered=is_buffered)

    def _flatten_samples(
        self, activation: torch.Tensor, feature_count: int | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the activation as rows (n, d), and the mask as (n,)."""
        dim, mask = self._dim, self._mask
        if activation.is_nested:  # as in nn.TransformerEncoder, which drops the trailing padding
            if activation.ndim != 3 or dim not in (-1, 2):
                raise ValueError("A nested tensor must have three axes, with the features last.")
            sequences = activation.unbind()
            if mask is not None and mask.ndim == 2 and len(mask) == len(sequences):
                mask = torch.cat([row[: len(x)] for row, x in zip(mask, sequences, strict=True)])
            activation, dim = torch.cat(sequences), -1
        shape = tuple(activation.shape)
        if not -len(shape) <= dim < len(shape) or feature_count not in (None, shape[dim]):
            length = f", which had the length {feature_count} before" if feature_count else ""
            raise ValueError(
                f"Its {self._capture} has the shape {shape}, but dim={dim} must be the axis of the "
                f"features{length}. Set dim to that axis."
            )
        self._options.validate_feature_count(shape[dim])
        rows = activation.movedim(dim, -1)
        sample_shape = tuple(rows.shape[:-1])
        if mask is not None and sample_shape not in (mask.shape, (mask.numel(),)):
            raise ValueError(
                f"The mask has the shape {tuple(mask.shape)}, but the sample axes of the "
                f"{self._capture} have the shape {sample_shape}. Call set_mask before each forward "
                "pass, and use another collector for modules that have other sample axes."
            )
        rows = rows.reshape(math.prod(sample_shape), shape[dim])
        return rows, None if mask is None else mask.flatten()

    def _create_stream(self, loaded: StatisticsAccumulator | None = None) -> ActivationStream:
        accumulator = loaded or StatisticsAccumulator(options=None)
        budget = revalidate_budget(accumulator.statistics, accumulator.error_budget, self._options)
        # Without options every product is in float64: no rank knows the eigenvalues of the whole.
        options = self._options if get_rank_among_several() is None else None
        return ActivationStream(
            replace(accumulator, options=options, error_budget=budget, result_backend=self._backend)
        )

    def _read_stream(self, name: str, feature_count: int) -> FitState:
        for entry in self._invalid_mask_entries.values():
            validate_mask_values(entry)
        accumulator = replace(self._streams[name].read_accumulator(), options=self._options)
        if accumulator.statistics is None:
            backend = self._backend or get_backend(torch.empty(0, device="cpu"))
            empty = SufficientStatistics.create_empty(backend, 32, feature_count)
            accumulator = replace(accumulator, statistics=empty)
        return FitState(feature_count=feature_count, accumulator=accumulator)

    def _fit_module(self, name: str, feature_count: int | None, process_group: Any) -> FitState:
        if feature_count is None and not self._streams[name].error_message:
            raise ValueError(
                "It has not run inside the with block. Run the model there, or omit the module "
                "from the patterns of compute_fits."
            )
        read_stream = functools.partial(self._read_stream, name, feature_count or 0)
        if process_group is None:
            stream = read_stream()
        else:
            stream = merge_streams(read_stream, self._options, process_group)
        return FitState(
            feature_count=stream.feature_count,
            model=stream.get_model(),
            parameters=self._parameters,
        )

    def _get_settings(self) -> dict[str, Any]:
        """Return what a stored state must share with this collector."""
        return {
            "version": _STATE_VERSION,
            "modules": list(self._modules),
            "capture": self._capture,
            "dim": self._dim,
        }


def _remove_compile_prefix(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _match_names(names: Iterable[str], patterns: str | Iterable[str]) -> list[str]:
    """Return the names that match any pattern, in their own order."""
    names, matches = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"A pattern is of type {type(pattern).__name__}. Pass module names.")
        plain_pattern = _remove_compile_prefix(pattern)
        if not (found := {name for name in names if fnmatch.fnmatchcase(name, plain_pattern)}):
            raise ValueError(
                f"The pattern {pattern!r} matches none of {len(names)} module names, which begin "
                f"with {names[:12]}. A pattern must match a whole name of named_modules()."
            )
        matches |= found
    if not matches:
        raise ValueError("patterns is empty. Pass at least one name or pattern, such as 'h.*.mlp'.")
    return [name for name in names if name in matches]


def _find_first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return next((x for x in map(_find_first_tensor, value) if x is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def _gather_feature_counts(counts: dict[str, int | None], group: Any) -> dict[str, int | None]:
    """Return the width of each module, which a rank knows only if the module has run there."""
    gathered = gather_objects(counts, group)
    if any(list(other) != list(counts) for other in gathered):
        raise ValueError(
            f"The ranks select different modules: {[list(other) for other in gathered]}. Pass the "
            "same patterns on every rank."
        )
    return {name: max(other[name] or 0 for other in gathered) or None for name in counts}


@contextmanager
def _name_module_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Module {name!r}: {error}") from error
