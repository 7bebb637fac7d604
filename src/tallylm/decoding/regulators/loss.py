"""The gates as terms of a training loss, over fixed spans of each window."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, relu

from tallylm.decoding.regulators.embedders import REPEATED_SHARE
from tallylm.decoding.regulators.gates import wanted_entropy
from tallylm.decoding.regulators.settings import Regulation
from tallylm.models.neural.trainer import Seen

_SPAN = 16
_ANCHORS = 4


@dataclass(frozen=True)
class Regulariser:
    """A window's first span stands for the request, and its rarest tokens for the anchors."""

    settings: Regulation

    def __call__(self, seen: Seen) -> Tensor:
        weighted = (self._weight(gate) * term for gate, term in self.terms(seen).items())
        return sum(weighted, seen.logits.new_zeros((), dtype=torch.float32))

    def terms(self, seen: Seen) -> dict[str, Tensor]:
        """Shapes use B rows, N spans, L tokens in a span, H heads and K keys."""
        settings, length = self.settings, seen.inputs.shape[1]
        size = min(_SPAN, length // 3)
        if size < 1:
            return {}

        def in_spans(x: Tensor, axis: int = 1) -> Tensor:
            return torch.unflatten(x.narrow(axis, 0, length // size * size), axis, (-1, size))

        tokens, logs = in_spans(seen.inputs), in_spans(seen.logits).float().log_softmax(3)
        nodes = normalize(in_spans(seen.hidden).float().mean(2), dim=2)  # [B, N, width]
        goal = nodes[:, :1].detach()
        delta = (1 - (nodes * goal).sum(2)).clamp(0, 1)[:, 1:]
        gain = self._gain(delta.detach())
        before = nodes.detach().cumsum(1)[:, :-1]
        terms = {
            "wri": lambda: self._wri(tokens, logs, gain),
            "wai": lambda: self._wai(in_spans(seen.attention, 2).mean(3), gain),
            "way": lambda: self._way(tokens, logs),
            "wdt": lambda: relu(1 - cosine_similarity(nodes[:, 1:], before, dim=2) - settings.mu),
            "wtf": lambda: self._wtf(delta, (nodes[:, 1:] - goal + settings.k_bias).norm(dim=2)),
        }
        return {gate: terms[gate]().mean() for gate in settings.gates if self._weight(gate)}

    def _weight(self, gate: str) -> Any:
        return getattr(self.settings, f"lambda_{gate}")

    def _gain(self, delta: Tensor) -> Tensor:
        settings = self.settings
        progress = (-delta.diff(prepend=delta[:, :1])).clamp(min=settings.zeta_min)
        w = (delta * progress**settings.omega + settings.phi + settings.epsilon).clamp(
            -settings.theta_c, settings.theta_c
        )
        return 2 * w.abs().sigmoid() - 1

    def _wri(self, tokens: Tensor, logs: Tensor, gain: Tensor) -> Tensor:
        settings, first = self.settings, tokens[:, 0]
        counts = tokens.flatten().bincount()[first]
        anchors = first.gather(1, counts.topk(min(_ANCHORS, first.shape[1]), largest=False).indices)
        later = logs[:, 1:]
        probs = later.gather(3, anchors[:, None, None].expand(*later.shape[:3], -1)).exp()
        held = 1 - torch.log1p(-probs.clamp(max=1 - 1e-6)).sum(2).exp()  # [B, N - 1, anchors]
        return relu((settings.tau_wri + settings.alpha_wri * gain).clamp(max=1) - held.mean(2))

    def _wai(self, attention: Tensor, gain: Tensor) -> Tensor:
        settings, count = self.settings, attention.shape[1]
        heads = attention[..., 1:].float()  # [B, H, N, K], without the first key
        units = normalize(heads, dim=3)
        alike = (units.sum(1).square().sum(2) - count) / max(1, count * (count - 1))
        shared = heads[:, :, 1:] * (heads[:, :, :-1] > 0)
        steady = cosine_similarity(shared, heads[:, :, :-1], dim=3).mean(1)
        excess = relu(alike[:, 1:] - settings.rho_wai) + relu(settings.sigma_wai - steady)
        return (1 + settings.beta_wai * gain) * excess

    def _way(self, tokens: Tensor, logs: Tensor) -> Tensor:
        runs = tokens.flatten(1).unfold(1, min(4, tokens.shape[2]), 1)
        again = (runs[:, :, None] == runs[:, None]).all(3).tril(-1).any(2)
        again = torch.cat([again.new_zeros(len(again), runs.shape[2] - 1), again], 1)
        repeats = again.view(tokens.shape).float().mean(2) > REPEATED_SHARE
        chosen = logs[repeats]
        entropy = -(chosen.exp() * chosen).sum(2).mean(1)
        wanted = [
            wanted_entropy(self.settings, None, True, now, logs.shape[3])
            for now in entropy.tolist()
        ]
        return relu(entropy.new_tensor(wanted) - entropy).sum() / repeats.numel()

    @staticmethod
    def _wtf(delta: Tensor, residues: Tensor) -> Tensor:
        count = residues.shape[1]
        window = residues.new_ones(count, count).tril().triu(-4)
        return relu(delta.diff()) + relu((residues @ (window / window.sum(1, True)).T).diff())
