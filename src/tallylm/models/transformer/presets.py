"""Named designs for `gpt` and `looped`."""

from typing import Any

from tallylm.errors import require
from tallylm.models.transformer.design import Design, Recipe, Shape

_NANOGPT: dict[str, Any] = {"positions": "learned", "init": "scaled"}
_NANOGPT_TRAINING: dict[str, Any] = {
    "rate": 1e-3,
    "warmup": 100,
    "schedule": "cosine",
    "final_rate": 0.1,
}
_QUICK: dict[str, Any] = {"biases": True, "tied": False}
_QUICK_TRAINING: dict[str, Any] = {
    "beta2": 0.98,
    "weight_decay": 0.01,
    "curriculum": 0.2,
}

PRESETS = {
    "gpt": {
        "default": Design(
            Shape(96, 3, 192, 64, rotary_base=100, activation="swiglu", init="zeroed", **_QUICK),
            Recipe(1500, 0.01, matrix_rate=0.02, passes=6, **_QUICK_TRAINING),
        ),
        "small": Design(
            Shape(48, 4, 192, 32, **_NANOGPT),
            Recipe(
                3000,
                1e-3,
                batch=16,
                beta2=0.999,
                weight_decay=0.01,
                warmup=0,
                clip=0.0,
                schedule="constant",
                validations=10,
            ),
        ),
        "nanogpt-cpu": Design(
            Shape(128, 4, 512, 64, layers=4, **_NANOGPT),
            Recipe(2000, batch=12, **_NANOGPT_TRAINING),
        ),
        "nanogpt-gpu": Design(
            Shape(384, 6, 1536, 256, layers=6, dropout=0.2, **_NANOGPT),
            Recipe(5000, batch=64, validations=20, **_NANOGPT_TRAINING),
        ),
    },
    "looped": {
        "default": Design(
            Shape(
                48,
                4,
                96,
                128,
                attention="stick",
                positions="digits",
                activation="relu",
                norm="plain",
                loop="gated",
                loops=4,
                init="plain",
                **_QUICK,
            ),
            Recipe(
                3000,
                0.007,
                matrix_rate=0.007,
                passes=12,
                batch_tokens=512,
                vary_loops=True,
                **_QUICK_TRAINING,
            ),
        ),
        "reference": Design(
            Shape(
                256,
                8,
                341,
                128,
                kv_heads=2,
                rotary_base=10_000,
                activation="swiglu",
                norm="rms",
                loop="stable",
                loops=4,
                experts=4,
                expert_hidden=512,
                lora_rank=8,
                halting=True,
            ),
            Recipe(
                30_000,
                3e-4,
                batch=128,
                beta2=0.95,
                warmup=2000,
                schedule="cosine",
                final_rate=1 / 30,
                validations=30,
            ),
        ),
    },
}


def design_of(kind: str, preset: str = "default", /, **settings: Any) -> Design:
    require(kind in PRESETS, f"--model takes {' or '.join(PRESETS)} here, not {kind!r}")
    known = ", ".join(PRESETS[kind])
    require(preset in PRESETS[kind], f"--model {kind} has no preset {preset!r}; choose {known}")
    return PRESETS[kind][preset].changed(**settings)
