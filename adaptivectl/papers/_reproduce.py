"""Runs the papers and writes their figures, their tables and the report."""

import atexit
import collections
import csv
import dataclasses
import gc
import importlib
import json
import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from .. import plots
from .._errors import InputError, unknown, whole_number
from ..compiler import cache_compiled_code
from ..engine import Progress
from ._comparison import Claim, Comparison, Table, Verdict, as_text

PAPERS = ("single-neuron", "ball-beam", "omni-robot", "morphing-aircraft")
_REPORTS = ("report.md", "report.json")


def reproduce(
    paper: str | None = None,
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    progress: Progress | None = None,
    processes: int = 1,
) -> dict[str, list[Claim]]:
    """Run a paper's simulations, and compare the results with what it published.

    **Arguments:**

    - `paper`: one of `PAPERS`. By default, all of them.
    - `out`: the folder to write. It gets `report.md`, `report.json`, and a folder for each paper
      with its figures as PNG and its tables as CSV.
    - `overwrite`: replace those files if they exist.
    - `progress`: called with the number of papers done, and the total.
    - `processes`: how many papers may run at once. With more than one, a script must make this
      call under `if __name__ == "__main__":`, as `multiprocessing` requires.

    **Returns:** each paper's claims, by its name.
    """
    if paper is not None and paper not in PAPERS:
        raise unknown("paper", paper, PAPERS)
    processes = whole_number("processes", processes)
    names, folder = PAPERS if paper is None else (paper,), Path(out)
    if folder.is_file():
        raise InputError(f"out is {folder}, which is a file. Give a folder.")
    wanted = [folder / name for name in _REPORTS]
    wanted += [path for name in names for path in (folder / name).glob("*")]
    if not overwrite and (taken := [path for path in wanted if path.exists()]):
        raise InputError(f"{taken[0]} exists. Give another folder, or ask to overwrite it.")
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)

    report, done = progress or (lambda done, total: None), {}
    report(0, len(names))
    for name, comparison in _finished(names, folder, min(processes, len(names))):
        done[name] = comparison
        if len(done) < len(names):
            report(len(done), len(names))
    comparisons = {name: done[name] for name in names}
    for name, text in zip(_REPORTS, (_markdown(comparisons), _json(comparisons)), strict=True):
        (folder / name).write_text(text + "\n", encoding="utf-8")
    report(len(names), len(names))
    return {name: list(comparison.claims) for name, comparison in comparisons.items()}


class _Written(NamedTuple):
    """A comparison whose files are written. Of each of its `figures`, it holds the caption."""

    title: str
    claims: Sequence[Claim]
    figures: Mapping[str, str]
    tables: Mapping[str, Table]


def _finished(names: Sequence[str], folder: Path, processes: int) -> Iterator[tuple[str, _Written]]:
    if processes == 1:
        yield from (_run(name, folder) for name in names)
        return
    spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    pool = ProcessPoolExecutor(processes, spawn, _start_worker)
    try:
        # The longest are listed last, and must start first.
        futures = [pool.submit(_run, name, folder) for name in reversed(names)]
        yield from (future.result() for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    # Ctrl-C would otherwise end one paper and begin the next.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if os.environ.get("ADAPTIVECTL_CACHE"):
        cache_compiled_code()


def _run(name: str, folder: Path) -> tuple[str, _Written]:
    module = importlib.import_module(f"._{name.replace('-', '_')}", __package__)
    title, claims, figures, tables = comparison = module.reproduce()
    _write_files(comparison, folder / name)
    captions = {stem: " ".join(figure.get_suptitle().split()) for stem, figure in figures.items()}
    return name, _Written(title, claims, captions, tables)


def _write_files(comparison: Comparison, folder: Path) -> None:
    for name, figure in comparison.figures.items():
        plots.save_figure(figure, folder / f"{name}.png", dpi=130)
    for name, table in comparison.tables.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            rows = ([as_text(cell) for cell in row] for row in table.rows)
            csv.writer(file).writerows([table.columns, *rows])


def _json(comparisons: Mapping[str, _Written]) -> str:
    papers = {
        name: {
            "title": comparison.title,
            "claims": [dataclasses.asdict(claim) for claim in comparison.claims],
            "figures": [f"{name}/{figure}.png" for figure in comparison.figures],
            "tables": [f"{name}/{table}.csv" for table in comparison.tables],
        }
        for name, comparison in comparisons.items()
    }
    return json.dumps(papers, indent=2, allow_nan=False)


def _markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    cells = ([as_text(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _markdown(comparisons: Mapping[str, _Written]) -> str:
    counts = {
        name: collections.Counter(claim.verdict for claim in comparison.claims)
        for name, comparison in comparisons.items()
    }
    blocks = [
        "# Published results beside ours",
        _markdown_table(
            ["Paper", *(verdict.capitalize() for verdict in Verdict)],
            ([name, *(count[verdict] for verdict in Verdict)] for name, count in counts.items()),
        ),
    ]
    headings = [field.name.capitalize() for field in dataclasses.fields(Claim)]
    for name, comparison in comparisons.items():
        blocks += [f"## {name}", comparison.title]
        blocks.append(_markdown_table(headings, map(dataclasses.astuple, comparison.claims)))
        for table in comparison.tables.values():
            blocks += [f"### {table.caption}", _markdown_table(table.columns, table.rows)]
        blocks.append("### Figures")
        for stem, caption in comparison.figures.items():
            blocks.append(f"![{caption}]({name}/{stem}.png)")
    return "\n\n".join(blocks)
