"""How a trained network does on some examples, by its number of loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from tallylm.models.transformer.attention import pick
from tallylm.models.transformer.looping import Trace
from tallylm.models.transformer.network import Network
from tallylm.models.transformer.training import IGNORED, Rows, summed_loss
from tallylm.tasks.interface import Example
from tallylm.tasks.prompted.batches import Coder, by_length

TOKENS_AT_ONCE = 1536


def validate(network: Network, batches: Sequence[Rows]) -> dict[str, float]:
    loss, right = 0.0, []
    for rows in batches:
        inputs, targets, wanted = rows.tensors(network.tokens.device)
        logits = network(inputs, wanted)
        loss += summed_loss(logits, targets).item()
        right += _all_right(logits, targets).tolist()
    count = sum(int((rows.targets != IGNORED).sum()) for rows in batches)
    return {"loss": loss / count, "accuracy": sum(right) / len(right)}


def measure(
    network: Network,
    coder: Coder,
    examples: Sequence[Example],
    counts: Sequence[int],
    trivial_answer: Sequence[str],
) -> dict[str, Any]:
    """Accuracy for each loop count, and how the state at the separator moves from loop to loop."""
    right, cosines, halted, hard = [], [], [], []
    for group in by_length(examples, TOKENS_AT_ONCE):
        inputs, targets, wanted = coder.rows(group).tensors(network.tokens.device)
        trace = Trace(counts)
        network(inputs, wanted, max(counts), trace=trace)
        right.append(torch.stack([_all_right(trace.logits[n], targets) for n in counts], 1))
        hard += [tuple(example.answer) != tuple(trivial_answer) for example in group]
        if trace.states:
            states = torch.cat([pick(state, wanted[:, :1]) for state in trace.states], 1)
            cosines.append(
                cosine_similarity(states[:, 1:].cpu().double(), states[:, :-1].cpu().double(), 2)
            )
        if trace.weights:
            halted.append((torch.stack(trace.weights) > 0).sum(0).gather(1, wanted[:, :1]))
    hits = torch.cat(right).cpu().numpy()
    figures = {"accuracy": hits.mean(0).tolist(), "baseline": 1 - float(np.mean(hard))}
    if any(hard):
        figures["accuracy_where_baseline_fails"] = hits[hard].mean(0).tolist()
    if cosines:
        figures["cosine"] = torch.cat(cosines).mean(0).tolist()
    if halted:
        figures["halts_after"] = torch.cat(halted).float().mean().item()
    return figures


def _all_right(logits: Tensor, targets: Tensor) -> Tensor:
    """Greedy decoding writes the answer just when each of its tokens is the likeliest in turn."""
    return ((logits.argmax(2) == targets) | (targets == IGNORED)).all(1)
