"""The regulators' settings, with their ranges and profiles."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tallylm._base.errors import require

GATES = ("wri", "wai", "way", "wdt", "wtf")
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
PROFILES: dict[str, dict[str, Any]] = {
    "working": {},
    "conservative": {"tau_wri": 0.75, "eta_prog": 0.015},
    "literal": {
        "kappa_wri": 1.0,
        "mu_wdt": 0.25,
        "t_max": 7,
        "stop_when_close": True,
        "bar_repeats": False,
    },
}
_ALIASES = {"lambda": [f"lambda_{gate}" for gate in GATES]}


def _within(default: float | None, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Regulation:
    """Make one with `Regulation.of`. The manual says what each setting does."""

    profile: str = "working"
    gates: Collection[str] = GATES
    embedder: Any = None  # `tfidf`, `hf:NAME`, or a function from strings to unit vectors
    checker: Any = None  # `hf:NAME`, or a function from premises and claims to truths in [-1, 1]
    good_text: str | None = field(default=None, repr=False)  # to calibrate on
    tau_wri: float = _within(0.60, 0.3, 0.9)
    kappa_wri: float = _within(3.0, 0, 5)
    rho_wai: float = _within(0.75, 0.5, 0.95)
    sigma_wai: float = _within(0.70, 0.4, 0.95)
    eta_prog: float = _within(0.03, 0, 0.1)
    xi: float = _within(0.80, 0, 1.5)
    h_min: float = _within(2.5, 1, 7)
    h_max: float = _within(5.0, 3, 10)
    mu_wdt: float | None = _within(None, 0.05, 1)  # 0.65 for MiniLM, and else calibrated
    alpha_wri: float = _within(0.60, 0, 1.5)
    beta_wai: float = _within(0.60, 0, 1.5)
    gamma_wdt: float = _within(0.60, 0, 1.5)
    gamma_wtf: float = _within(0.60, 0, 1.5)
    gamma_way: float = _within(0.0, 0, 1.5)
    zeta_min: float = _within(0.10, 0, 0.5)
    omega: float = _within(1.0, 0.1, 2)
    theta_c: float = _within(0.75, 0.2, 1.5)
    phi: float = _within(0.15, 0, 1)
    h: float = _within(0.02, 0, 2)
    epsilon: float = _within(0.0, -1, 1)
    k_bias: float = _within(0.0, -1, 1)
    lambda_wri: float = _within(0.01, 0, 1)
    lambda_wai: float = _within(0.01, 0, 1)
    lambda_way: float = _within(0.01, 0, 1)
    lambda_wdt: float = _within(0.01, 0, 1)
    lambda_wtf: float = _within(0.01, 0, 1)
    t_max: int | None = _within(None, 1, math.inf)
    delta_stop: float = _within(0.35, 0.1, 0.5)
    delta_risk: float | None = _within(None, 0, 1)  # 0.60 for MiniLM, and else calibrated
    constant_w: float | None = _within(None, -1.5, 1.5)  # in place of the coupler
    stop_when_close: bool = False
    bbam: bool = False
    bridges: bool = True
    bar_repeats: bool = True

    def __post_init__(self) -> None:
        require(self.profile in PROFILES, f"--profile takes {', '.join(PROFILES)}")
        names = self.gates.replace(",", " ").split() if isinstance(self.gates, str) else self.gates
        wanted = {str(name).lower() for name in names} - {"none"}
        require(wanted <= set(GATES), f"--gates takes some of {', '.join(GATES)}, or none")
        object.__setattr__(self, "gates", tuple(gate for gate in GATES if gate in wanted))
        for own in fields(self):
            name, value = own.name, getattr(self, own.name)
            if own.type is bool:
                require(isinstance(value, bool), f"{name} takes true or false")
            elif "range" in own.metadata and not (value is None and own.default is None):
                (low, high), kind = own.metadata["range"], int if name == "t_max" else int | float
                valid = isinstance(value, kind) and not isinstance(value, bool)
                span = f"a whole number from {low}" if kind is int else f"from {low} to {high}"
                require(valid and low <= value <= high, f"{name} must be {span}")
        require(self.h_min <= self.h_max, "h_min must not pass h_max")

    @classmethod
    def of(cls, profile: str = "working", **settings: Any) -> "Regulation":
        """A profile, with any settings changed. `lambda` sets all five."""
        for alias, names in _ALIASES.items():
            if alias in settings:
                settings = dict.fromkeys(names, settings.pop(alias)) | settings
        unknown = min(settings.keys() - {own.name for own in fields(cls)}, default=None)
        require(unknown is None, f"the regulators have no setting {unknown!r}")
        return cls(profile, **PROFILES.get(profile, {}) | settings)

    @property
    def literal(self) -> bool:
        return self.profile == "literal"

    @property
    def risk(self) -> float:
        return 0.60 if self.delta_risk is None else self.delta_risk

    @property
    def mu(self) -> float:
        return 0.65 if self.mu_wdt is None else self.mu_wdt

    def calibrated(self, risk: float, mu: float) -> "Regulation":
        """What the caller set stays."""
        return replace(
            self,
            delta_risk=risk if self.delta_risk is None else self.delta_risk,
            mu_wdt=max(0.05, mu) if self.mu_wdt is None else self.mu_wdt,
        )

    def numbers(self) -> dict[str, Any]:
        """The settings as a trace records them."""
        others = ("profile", "embedder", "checker", "good_text")
        own = {name: value for name, value in vars(self).items() if name not in others}
        return own | {"delta_risk": self.risk, "mu_wdt": self.mu}


# --- The regulators as instructions to a model, from the same settings.


def prompt_rules(own: Regulation | None = None) -> str:
    """A system prompt. A model cannot measure these numbers, so ignore any that it prints."""
    own = own or Regulation()
    rules = {
        "wri": "List the key terms of the request as anchors, and keep at least "
        f"{own.tau_wri:.0%} of them in every three sentences.",
        "wai": "Give two distinct reasons, not one reason twice "
        f"(their overlap below {own.rho_wai:.2f}).",
        "way": f"If you repeat yourself or gain less than {own.eta_prog:.2f}, try one new idea.",
        "wdt": f"Before a detour (a distance over {own.mu:.2f}), justify it in one sentence.",
        "wtf": f"If you drift twice running (a distance over {own.risk:.2f}), return to your last "
        "sound step. If that fails twice, ask for the one smallest fact that you lack.",
    }
    lines = [f"{gate.upper()}: {rules[gate]}" for gate in own.gates]
    ending = (
        "After the answer, add one line for each sentence: topic, rule used, distance, insight."
    )
    limit = [f"Write at most {own.t_max} sentences."] if own.t_max else []
    opening = "Answer the request under these rules. A distance runs from 0, on topic, to 1."
    return "\n".join([opening, *lines, *limit, ending])
