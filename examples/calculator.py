"""A tool, and sums that a small model cannot do without it.

python examples/calculator.py runs/calculator-data     writes problems, and traces for a warm start
python play.py --task dataset --data runs/calculator-data/problems.jsonl \\
    --task-option tools=examples/calculator.py:calculate --player keyboard
"""

import json
import operator
import random
import sys
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(a: int, op: str, b: int) -> int:
    """Work out a sum.

    Args:
        a: A number.
        op: +, - or *
        b: A number.
    """
    return OPERATIONS[op](operator.index(a), operator.index(b))  # whole numbers only


def problem_and_trace(rng: random.Random) -> tuple[dict, dict]:
    a, op, b = rng.randrange(1000, 100_000), rng.choice("+-*"), rng.randrange(1000, 100_000)
    question, answer = f"What is {a} {op} {b}?", str(calculate(a, op, b))
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"a": a, "op": op, "b": b}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": answer},
        {"role": "assistant", "content": f"\\boxed{{{answer}}}"},
    ]
    return {"question": question, "answer": answer}, {"messages": messages}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True)
    problems, traces = zip(*(problem_and_trace(random.Random(i)) for i in range(2200)), strict=True)
    for name, rows in (("problems", problems[:2000]), ("traces", traces[2000:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
