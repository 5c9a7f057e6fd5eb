"""Time and memory of reading a data set's problems and holding some out, at two sizes.

    python bench/reader.py                  100,000 and 1,000,000 rows, in each form
    python bench/reader.py 1000 10000

Each figure comes from a new process. Memory is its peak, less what it had before it read anything.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

FORMS = ["jsonl", "json", "csv", "parquet"]


def write(path: Path, count: int) -> None:
    import pandas

    questions = [
        f"A café sells {i} cakes on Monday, and {i % 97} more on Tuesday. How many in all?" for i in range(count)
    ]
    frame = pandas.DataFrame({"question": questions, "answer": [str(i + i % 97) for i in range(count)]})
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=path.suffix == ".jsonl", force_ascii=False)


def peak() -> float:
    """In MB. Unlike getrusage's, this peak does not start at the parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(data: str) -> None:
    import datasets  # noqa: F401  (its import is no part of the reading)

    from gtr_turbo import problems
    from gtr_turbo.config import Config

    before, start = peak(), time.process_time()
    training, evaluation = problems.divide(Config(task="dataset", data=data))
    figures = {"cpu_seconds": round(time.process_time() - start, 1), "memory_mb": round(peak() - before)}
    size = {"rows": len(training) + len(evaluation), "file_mb": round(os.path.getsize(data) / 2**20, 1)}
    print(json.dumps({"form": Path(data).suffix[1:]} | size | figures))


def main(sizes: list[int]) -> None:
    for form in FORMS:
        for count in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                write(path := Path(scratch, f"problems.{form}"), count)
                environment = os.environ | {"HF_DATASETS_CACHE": scratch}
                subprocess.run([sys.executable, __file__, "--measure", path], env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2])
    else:
        main([int(size) for size in sys.argv[1:]] or [100_000, 1_000_000])
