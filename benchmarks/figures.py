"""Keep measured figures in data files, and write the manual's tables from them.

A benchmark stores each row as soon as it has measured it::

    table = Table("layers", "Shape", "plain", "bro")
    table.add("64, 16, 128", "358 ms", "1.18×")

The rows go to measured/NAME.json, each with its command, commit, date and hardware. A page shows
them between ``<!-- figures: NAME -->`` and ``<!-- end -->``. NAME may also be a template,
measured/NAME.md, in which ``{table[row][column]}`` stands for one cell.

    python benchmarks/figures.py [NAME ...]    rerun the commands of all tables, or of these
    python benchmarks/figures.py --render      only rewrite the pages from the data files

In a command, $DATA is the folder that MARGRAVE_TEST_DATA names.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from datetime import date
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MEASURED = ROOT / "benchmarks" / "measured"
VERSION = 1
MARKED = re.compile(r"^(<!-- figures: (\S+) -->\n).*?^(<!-- end -->)", re.M | re.S)


def data_folder():
    """Return the folder with mnist/, cifar-10-batches-bin/, models/ and tabular/."""
    if not os.environ.get("MARGRAVE_TEST_DATA"):
        sys.exit("Set MARGRAVE_TEST_DATA to the folder of data that docs/results.md describes.")
    return Path(os.environ["MARGRAVE_TEST_DATA"]).resolve()


def commit():
    """Return the last commit that changed the measured code, with + if it has changed since."""
    source = Path(find_spec("margrave").origin).parent

    def git(*arguments):
        found = subprocess.run(["git", *arguments, "."], cwd=source, capture_output=True, text=True)
        return found.stdout.strip()

    last = git("log", "-1", "--format=%h") or sys.exit(f"{source} is not in a git repository.")
    return last + "+" * bool(git("status", "--porcelain"))


def this_command():
    """Return this process's command line, in a form that runs on another machine."""
    words = ["python", Path(sys.argv[0]).resolve().relative_to(ROOT).as_posix()]
    data = os.environ.get("MARGRAVE_TEST_DATA", "").rstrip("/")
    for word in sys.argv[1:]:
        if data and Path(word).is_relative_to(data):
            words.append("$DATA" + word.removeprefix(data))
        elif Path(word).is_absolute():
            sys.exit(f"No other machine has {word}. Give a path under MARGRAVE_TEST_DATA.")
        else:
            words.append(shlex.quote(word))
    return " ".join(words)


def circumstances():
    import torch

    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    processor = named[1] if named else platform.machine()
    return {
        "command": this_command(),
        "commit": commit(),
        "date": date.today().isoformat(),
        "hardware": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "torch": version("torch"),
    }


def read(name):
    stored = json.loads((MEASURED / f"{name}.json").read_text(encoding="utf-8"))
    if stored["version"] != VERSION:
        sys.exit(f"{name}.json has version {stored['version']}, and this script reads {VERSION}.")
    return stored


class Table:
    """A stored table, in which the first ``key`` cells of a row name it.

    A new row replaces the row of its name. Other rows stay, unless the columns have changed.
    ``stated`` overrides the circumstances, for example with ``hardware="NVIDIA H100"``.
    """

    def __init__(self, name, *columns, key=1, **stated):
        self.name, self.head = name, {"version": VERSION, "columns": list(columns), "key": key}
        self.circumstances = circumstances() | stated
        print(_line(columns), flush=True)

    def add(self, *cells, note=None):
        """Store a row. ``note`` is a sentence on how it was measured, shown under the table."""
        cells, key, path = list(map(str, cells)), self.head["key"], MEASURED / f"{self.name}.json"
        print(_line(cells), flush=True)
        if len(cells) != len(self.head["columns"]):
            raise ValueError(f"{len(cells)} cells do not fit {self.head['columns']}.")
        stored = read(self.name) if path.exists() else {}
        earlier = stored["rows"] if stored.items() >= self.head.items() else []
        rows = {tuple(row["cells"][:key]): row for row in earlier}
        row = {"cells": cells, **self.circumstances} | ({"note": note} if note else {})
        rows[tuple(cells[:key])] = row
        write(self.name, self.head, rows.values())
        render_pages()


def write(name, head, rows):
    """Write one row to a line, so that a diff shows which rows were renewed."""
    lines = ",\n".join(f"  {json.dumps(row, ensure_ascii=False)}" for row in rows)
    text = f'{json.dumps(head, ensure_ascii=False)[:-1]}, "rows": [\n{lines}\n]}}\n'
    (MEASURED / f"{name}.json").write_text(text, encoding="utf-8")


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _row_name(row, stored):
    return ", ".join(row["cells"][: stored["key"]])


def _source(row):
    """Say how a row was measured."""
    threads = "1 thread" if row["threads"] == 1 else f"{row['threads']} threads"
    changed = " with uncommitted changes" * row["commit"].endswith("+")
    where = (
        f"commit {row['commit'].rstrip('+')}{changed} ({row['date']}), on {threads} of "
        f"{row['hardware']} with PyTorch {row['torch']}"
    )
    return f"by `{row['command']}`, at {where}. {row.get('note', '')}".rstrip()


def table_text(name):
    stored, sources = read(name), {}
    for row in stored["rows"]:
        # The first cell is name enough where all the rows that begin with it have one source.
        first = row["cells"][0]
        alike = {_source(each) for each in stored["rows"] if each["cells"][0] == first}
        label = first if len(alike) == 1 else _row_name(row, stored)
        sources.setdefault(_source(row), {})[label] = None
    lines = [_line(stored["columns"]), "|---" * len(stored["columns"]) + "|"]
    lines += [*(_line(row["cells"]) for row in stored["rows"]), ""]
    if len(sources) == 1:
        lines.append(f"Measured {next(iter(sources))}")
    else:
        lines += [f"- {'; '.join(names)}: measured {source}" for source, names in sources.items()]
    return "\n".join(lines)


def table_names():
    return sorted(path.stem for path in MEASURED.glob("*.json"))


def template_text(path):
    cells = {name: {} for name in table_names()}
    for name, rows in cells.items():
        stored = read(name)
        for row in stored["rows"]:
            named = dict(zip(stored["columns"], row["cells"], strict=True))
            rows[_row_name(row, stored).replace("`", "")] = named
    return path.read_text(encoding="utf-8").format_map(cells).strip()


def rendered(text):
    def block(match):
        template = MEASURED / f"{match[2]}.md"
        if template.exists():
            body = template_text(template)
        else:
            body = table_text(match[2]) if match[2] in table_names() else "Not measured yet."
        return f"{match[1]}\n{body}\n\n{match[3]}"

    return MARKED.sub(block, text)


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def render_pages():
    for page in pages():
        text = page.read_text(encoding="utf-8")
        if (new := rendered(text)) != text:
            page.write_text(new, encoding="utf-8")


def rerun(names):
    """Run each command once, with the threads that it had. Return the commands that failed."""
    commands = {row["command"]: row["threads"] for name in names for row in read(name)["rows"]}
    failed = []
    for command, threads in commands.items():
        print(command, flush=True)
        words = shlex.split(command)[1:]
        if "$DATA" in command:
            words = [word.replace("$DATA", str(data_folder())) for word in words]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        if subprocess.run([sys.executable, *words], cwd=ROOT, env=environment).returncode:
            failed.append(command)
    return failed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(table_names()))
    parser.add_argument("--render", action="store_true", help="measure nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(table_names()):
        parser.error(f"There is no table {min(unknown)}. There are: {', '.join(table_names())}.")
    failed = [] if options.render else rerun(options.names or table_names())
    render_pages()
    if failed:
        sys.exit("These failed, so their rows may be old:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
