"""Storing users' likelihoods and networks, so that loading one runs no code from the file.

Loading imports nothing. It builds only torch's own layers, classes that were passed to
`torch.serialization.add_safe_globals`, and subclasses of `Likelihood`, whose constructors it does not call.
"""

import io
import pickle
import sys
from typing import Any

import torch
from torch import Tensor, nn

from pgf_lightning.likelihoods import LIKELIHOODS, Likelihood
from pgf_lightning.model.settings import Settings, plain, values_of


def describe_settings(settings: Settings) -> dict[str, Any]:
    """As plain values. The network is stored apart, and of a function only the name."""
    values = values_of(settings) | {"likelihood": _describe_likelihood(settings.likelihood)}
    return {
        name: {"function": getattr(value, "__name__", type(value).__name__)} if callable(value) else value
        for name, value in values.items()
        if name != "network"
    }


def restore_settings(values: dict[str, Any]) -> Settings:
    """From `describe_settings`, a user's own arguments, or a mixture."""
    for name, value in values.items():
        if isinstance(value, dict) and "function" in value:
            raise ValueError(
                f"the checkpoint was trained with your own {name}, {value['function']}, which it cannot hold. "
                f"Pass that or another one: load_from_checkpoint(path, {name}=...)"
            )
    return Settings(**values | {"likelihood": restore_likelihood(values.get("likelihood"))})


def restore_likelihood(description: Any) -> Any:
    """Names and objects pass through."""
    if not isinstance(description, dict):
        return description
    cls = _imported(description.get("class_path", ""), Likelihood)
    if cls is None or description.get("init_args") is None:
        raise ValueError(
            f"the likelihood {description.get('class_path')} cannot be rebuilt. Import it first, or pass likelihood="
        )
    likelihood: Likelihood = object.__new__(cls)
    vars(likelihood).update(description["init_args"])
    return likelihood


def store_module(module: nn.Module) -> Tensor | None:
    """The module's bytes, or None if it holds something like a lambda."""
    buffer = io.BytesIO()
    try:
        torch.save(module, buffer)
    except pickle.PicklingError, AttributeError, TypeError:
        return None
    return torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8)


def restore_module(stored: Tensor | None) -> nn.Module:
    advice = "Pass a network of the same design: load_from_checkpoint(path, network=...)"
    if stored is None:
        raise ValueError(f"the checkpoint holds its network's weights but not its design. {advice}")
    content = stored.cpu().numpy().tobytes()
    classes = {
        name: _imported(name, nn.Module) if name.startswith("torch.nn.modules.") else None
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    }
    if missing := sorted(name for name, cls in classes.items() if cls is None):
        raise ValueError(
            f"the checkpoint's network needs {', '.join(missing)}. "
            f"Pass its classes to torch.serialization.add_safe_globals first. Or: {advice}"
        )
    with torch.serialization.safe_globals([cls for cls in classes.values() if cls]):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _describe_likelihood(likelihood: Any) -> str | dict[str, Any]:
    cls = type(likelihood)
    for name, known in LIKELIHOODS.items():
        if cls is known and likelihood == known():
            return name
    module = "pgf_lightning.likelihoods" if cls in LIKELIHOODS.values() else cls.__module__
    attributes = {name: plain(value) for name, value in vars(likelihood).items()}
    return {"class_path": f"{module}.{cls.__name__}", "init_args": attributes if _is_plain(attributes) else None}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _imported(path: str, base: type) -> type | None:
    module, _, name = path.rpartition(".")
    cls = getattr(sys.modules.get(module), name, None)
    return cls if isinstance(cls, type) and issubclass(cls, base) else None
