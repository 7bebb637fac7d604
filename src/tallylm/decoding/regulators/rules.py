"""The regulators as instructions to a model, from the same settings."""

from tallylm.decoding.regulators.settings import Regulation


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
