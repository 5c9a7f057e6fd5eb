"""The installed command line: `gtr-turbo STAGE ...` becomes `python STAGE.py ...`, as in a checkout."""

import os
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
        package = Path(__file__).parent
        scripts = package / "scripts" if (package / "scripts").is_dir() else package.parent  # a wheel, or a checkout
        os.execv(sys.executable, [sys.executable, str(scripts / f"{stage}.py"), *sys.argv[2:]])


if __name__ == "__main__":
    main()
