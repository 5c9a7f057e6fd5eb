"""Save sums and differences from reasoning-gym as FOLDER/train.parquet and FOLDER/test.parquet, with none in both.

pip install '.[dataset]' reasoning-gym
python examples/sums_data.py FOLDER
"""

import sys
from pathlib import Path

import datasets
import reasoning_gym

generated = reasoning_gym.create_dataset("chain_sum", size=4000, seed=0, max_terms=2, max_digits=2)
answers = {item["question"]: item["answer"] for item in generated}  # each question once
problems = datasets.Dataset.from_dict({"question": list(answers), "answer": list(answers.values())})
(folder := Path(sys.argv[1])).mkdir(parents=True)
for split, rows in problems.train_test_split(test_size=300, seed=0).items():
    rows.to_parquet(folder / f"{split}.parquet")
