import re

import reasoning_gym


def score(reply: str, row: dict) -> dict[str, float]:
    """reasoning-gym's scorer, on the reply's last number, so no format is asked for. Partial credit is not paid."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", reply)
    right = reasoning_gym.get_score_answer_fn("chain_sum")(numbers[-1] if numbers else None, row) == 1
    return {"score": right, "accuracy": right}  # the reward, and success
