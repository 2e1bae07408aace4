"""`margrave verify` on instances of the 2021 verification competition.

    python benchmarks/vnncomp.py FOLDER --seconds 60
    python benchmarks/vnncomp.py FOLDER --seconds 60 --without-attacks --only ,sat,

FOLDER holds instances.csv, with the columns onnx, vnnlib and published_verdict, and the files that
it names, packed with xz. They are unpacked, listed in the competition's form and given to the
command. The script fails if a published verdict is contradicted.

--cpu and --without-attacks decide in this process instead, and limit CPU time, which suits a busy
machine. That leaves out the seconds that loading torch takes.
"""

import argparse
import csv
import json
import lzma
import math
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path


class Spent(BaseException):
    pass


def unpacked(source: Path, name: str, folder: Path) -> Path:
    target = folder / name.removesuffix(".xz")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(lzma.decompress((source / name).read_bytes()))
    return target


def by_command(pairs, seconds, folder):
    listed = folder / "instances.csv"
    with listed.open("w", newline="") as file:
        csv.writer(file).writerows((*pair, seconds) for pair in pairs)
    command = [sys.executable, "-m", "margrave", "verify", listed, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["instances"]


def in_process(pairs, seconds, attacks):
    from margrave.verifying.deciding import decide

    def stop(*_):
        raise Spent

    signal.signal(signal.SIGPROF, stop)
    for pair in pairs:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            record = vars(decide(*pair, math.inf, attacks=attacks))
        except Spent:
            record = {"result": "timeout", "domains": None}
        signal.setitimer(signal.ITIMER_PROF, 0)
        yield record | {"seconds": time.process_time() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", default="", help="Take the lines that hold this text.")
    parser.add_argument("--every", type=int, default=1, help="Take every n-th of those.")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--without-attacks", action="store_true")
    given = parser.parse_args()
    with (given.folder / "instances.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if given.only in ",".join(row.values())]
    rows, counts, contradicted = rows[:: given.every], Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pairs = [[unpacked(given.folder, r[k], folder) for k in ("onnx", "vnnlib")] for r in rows]
        if given.cpu or given.without_attacks:
            records = in_process(pairs, given.seconds, not given.without_attacks)
        else:
            records = by_command(pairs, given.seconds, folder)
        for row, pair, record in zip(rows, pairs, records, strict=True):
            ours, theirs = record["result"], row["published_verdict"]
            counts[row["benchmark"], ours] += 1
            contradicted += {ours, theirs} == {"sat", "unsat"}
            cost = f"{record['seconds']:5.1f} s {record['domains']!s:>7} domains"
            print(f"{ours:8} published {theirs:8} {cost}", *(p.stem for p in pair), flush=True)
    for (benchmark, result), count in sorted(counts.items()):
        print(f"{benchmark:16} {result:8} {count}")
    decided = sum(count for (_, result), count in counts.items() if result in ("sat", "unsat"))
    print(f"Decided {decided} of {len(rows)}; contradicted {contradicted}.")
    sys.exit(bool(contradicted))


if __name__ == "__main__":
    main()
