"""Record what later releases must keep.

list      add what has become public or documented to surface.txt; refuses if anything there has gone or changed
samples   write a sample of each format into a new folder, named after this version
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import tiledsl as tile
from tests.surface import listing, writing


def update_list():
    before, now = listing.stored(), {title: [*lines()] for title, lines in listing.SECTIONS.items()}
    if gone := [line for title, lines in before.items() for line in listing.broken(lines, now.get(title, []))]:
        sys.exit("\n".join([*gone, "", listing.PROMISE]))
    now = {title: listing.to_list(title, now[title], before.get(title, []), listing.shown_words()) for title in now}
    listing.store(now)
    for title, lines in now.items():
        sys.stdout.writelines(f"+ {line}\n" for line in lines if line not in before.get(title, []))


def add_samples():
    if (folder := writing.SAMPLES / tile.__version__).exists():
        sys.exit(f"{folder} exists. If that version was released, raise `__version__`; otherwise delete the folder.")
    with tempfile.TemporaryDirectory() as temporary:
        (draft := Path(temporary, "samples")).mkdir()
        writing.write(draft)
        shutil.copytree(draft, folder)
    print(f"wrote {folder}")


if __name__ == "__main__":
    actions = {"list": update_list, "samples": add_samples}
    parser = argparse.ArgumentParser(
        "python -m tests.surface", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=actions)
    actions[parser.parse_args().action]()
