"""What transformers' and PEFT's models say of themselves. Neither package is imported for other models."""

from __future__ import annotations

import json
from typing import Any


def sidecar_files(model: Any) -> dict[str, Any]:
    """With these files, the output folder is one for from_pretrained(). See Model::Companions."""
    if _is_a(model, "PeftModel") and not model.active_peft_config.is_prompt_learning:
        return _adapter(model)
    texts = {}
    if _is_a(model, "PreTrainedModel"):
        model.config.architectures = [type(model).__name__]
        configs = {name: getattr(model, name, None) for name in ("config", "generation_config")}
        texts = {f"{name}.json": each.to_json_string() for name, each in configs.items() if each}
    return {"texts": texts, "weights": {}}


def classes(model: Any) -> list[str]:
    """Empty unless they have been given names."""
    is_theirs = _is_a(model, "PreTrainedModel") or _is_a(model, "PeftModel")
    names = (getattr(model.config, "id2label", None) if is_theirs else None) or {}
    labels = range(len(names))
    if any(label not in names for label in labels) or all(
        names[label] == f"LABEL_{label}" for label in labels
    ):
        return []
    return [str(names[label]) for label in labels]


def _adapter(model: Any) -> dict[str, Any]:
    import peft

    state = model.state_dict(keep_vars=True)
    ours = {id(each): name for name, each in state.items()}
    theirs = peft.get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    config = model.active_peft_config.to_dict() | {"inference_mode": True}
    return {
        "texts": {"adapter_config.json": json.dumps(config, indent=2, default=sorted)},
        "weights": {"adapter_model.safetensors": {name: ours[id(each)] for name, each in theirs.items()}},
    }


def _is_a(model: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(model).__mro__)
