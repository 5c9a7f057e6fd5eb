"""ALFWorld's text games in worker processes: the gain in speed, and memory and temporary disk over many episodes.

    python bench/workers.py --data "$ALFWORLD_DATA"

The expert plays. Temporary disk counts the deleted files that the workers still map, which is how TextWorld holds it.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import psutil

from envs.common import validation
from envs.common.pool import Fault, Pool

SLOTS = 4


def play(pool: Pool, first: int, count: int) -> float:
    start = time.perf_counter()
    episodes = pool.run([(i % SLOTS, validation.expert_episode, (first + i, {})) for i in range(count)])
    assert not any(isinstance(episode, Fault) for episode in episodes), episodes
    return count / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=200, help="over which memory and disk are watched")
    args = parser.parse_args()
    pools = {n: Pool("alfworld-text", {"data": args.data, "train": True}, 120, n) for n in (0, args.workers)}
    for workers, pool in pools.items():
        play(pool, 0, SLOTS)  # imports, and making the envs
        print(f"{workers} workers: {play(pool, 100, 12):.2f} episodes a second", flush=True)
    for done in range(40, args.episodes + 1, 40):
        play(pools[args.workers], 1000 + done, 40)
        children = psutil.Process().children()
        memory = sum(child.memory_info().rss for child in children) / 2**20
        files = sum(".so" in m.path and not Path(m.path).exists() for child in children for m in child.memory_maps())
        print(f"after {done} episodes: {memory:.0f} MB in the workers, {files} temporary files of 32 MB", flush=True)
