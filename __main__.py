"""The installed command line: `gtr-turbo STAGE ...` runs STAGE.py from this folder, as it runs in a checkout."""

import runpy
import sys
from pathlib import Path

STAGES = ["train", "sft", "rollout", "guidance", "ppo", "merge", "report", "play"]


def main() -> None:
    usage = f"usage: gtr-turbo {{{','.join(STAGES)}}} ...\nEach stage explains its flags with --help."
    stage = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if stage in ("-h", "--help"):
        print(usage)
    elif stage not in STAGES:
        sys.exit(f"error: unknown stage {stage!r}; choose one of {', '.join(STAGES)}")
    else:
        folder = Path(__file__).parent
        sys.path.insert(0, str(folder))
        del sys.argv[1]
        runpy.run_path(str(folder / f"{stage}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
