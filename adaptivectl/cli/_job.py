"""What every verb does: read its study, run it, and write and report the result."""

import contextlib
import dataclasses
import enum
import itertools
import json
import math
import re
import sys
import tomllib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import adaptivectl as ac

from .. import results
from .._errors import InputError
from ._terminal import Reporter, print_table, progress_bar, records, remark

if TYPE_CHECKING:
    from ..studies import Study


class Format(enum.StrEnum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a value of the study. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def parsed_settings(settings: Sequence[str] | None) -> dict[str, Any]:
    """Each value is read as TOML, and otherwise as a number or as bare text."""
    values = {}
    for setting in settings or ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (key and equals and text):
            raise InputError(f"--set is {setting!r}. Give KEY=VALUE, as in controller.eta=20.")
        value: Any = text
        with contextlib.suppress(ValueError):
            value = float(text)
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError as error:
            if text[0] in "[{\"'":
                raise InputError(f"--set {key}: {text} is not valid TOML: {error}.") from None
        values[key.replace('"', "")] = value
    return values


def _plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: null stands for NaN and infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), indent=2, default=str)


@dataclasses.dataclass
class Output:
    """The options that say where a verb's results go."""

    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write.")] = Path("results")
    json: AsJson = False
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier files, in place of numbering new.")
    ] = False
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False

    def __post_init__(self) -> None:
        self.files: list[Path] = []
        self.stdout = sys.stdout

    def check_writable(self) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            # Where Windows denies access, `tempfile` may go on trying other names for hours.
            results.write_atomically(self.out / f".{uuid.uuid4().hex}", "").unlink()
        except OSError as error:
            why = "it is a file" if self.out.is_file() else error.strerror
            raise InputError(f"Cannot write in {self.out}: {why}. Give another --out.") from None

    def free_stem(self, wanted: str) -> Path:
        """A path to add suffixes to: `wanted`, or with a number if files of that name exist."""
        # To Windows and macOS, names that differ only in case are the same.
        names = [f"{path.name}.".casefold() for path in self.out.iterdir()]
        stems = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
        free = (s for s in stems if not any(n.startswith(f"{s}.".casefold()) for n in names))
        stem = wanted if self.overwrite else next(free)
        if stem != wanted:
            remark(f"{self.out / wanted} is taken, so this is {stem}. --overwrite replaces it.")
        return self.out / stem

    @contextlib.contextmanager
    def running(self, label: str) -> Iterator[Reporter]:
        """Yields the progress callback."""
        self.check_writable()
        ac.cache_compiled_code()
        with progress_bar(label, quiet=self.quiet) as report:
            yield report

    def report(self, rows: list[dict[str, Any]], notes: Sequence[str] = (), **more: Any) -> None:
        with contextlib.redirect_stdout(self.stdout):
            if self.json:
                print(as_json({**more, "summary": rows, "notes": notes, "files": self.files}))
                return
            if rows:
                print_table(list(map(str, rows[0])), [list(row.values()) for row in rows])
            print(*notes, *(f"wrote {path}" for path in self.files), sep="\n")


@dataclasses.dataclass
class Files(Output):
    """The options of a verb that writes a result with its figures."""

    format: Annotated[Format, typer.Option(help="The format of the figures.")] = Format.png
    csv: Annotated[bool, typer.Option("--csv", help="Also write the result as CSV.")] = False

    def write_views(self, result: Any, stem: Path, figures: Mapping[str, Any]) -> Any:
        """Write the figures, each given as a function that draws it, and any CSV."""
        table = ac.summary(result)
        if self.csv:
            for suffix, content in ((".csv", result), (".summary.csv", table)):
                self.files.append(ac.save_csv(content, f"{stem}{suffix}", overwrite=self.overwrite))
        for suffix, draw in figures.items():
            self.write_figure(draw, f"{stem}{suffix}.{self.format}")
        return records(table)

    def write_figure(self, draw: Callable[[], Any], path: str) -> None:
        self.files.append(ac.plots.save_figure(draw(), path))


@dataclasses.dataclass(kw_only=True)
class Job(Files):
    """The options of a verb that runs a study."""

    source: Annotated[
        str, typer.Argument(metavar="STUDY", help="A TOML file, or the name of a shipped study.")
    ]
    settings: Settings = None

    def read(self, verb: str, function: Any) -> "Study":
        """The study with its overrides, each of which must bear on this run."""
        values = parsed_settings(self.settings)
        self.verb, self.study = verb, ac.load_study(self.source).updated(values, verb=verb)
        ac.cache_compiled_code()
        self.study.loop  # noqa: B018 - first, so that a misspelt key is reported as such
        from ..studies._calls import keys_of
        from ..studies._document import LOOP_KEYS

        used = {*LOOP_KEYS, "parameters", "trim", verb, *keys_of(function).types}
        used |= {"metrics"} if verb == "simulate" else set()
        used -= {"controller"} if verb == "compare" else set()
        for key in values:
            if re.split(r"[.\[]", key)[0] not in used:
                raise InputError(f"--set {key} would change nothing: this run does not use it.")
        return self.study

    def run(self, function: Any, **overrides: Any) -> Any:
        from ..studies._calls import keys_of

        takes = keys_of(function).types
        with self.running(f"{self.verb} {self.study.name}") as report:
            hooks = {"progress": report, "callback": report.status}
            overrides |= {name: hook for name, hook in hooks.items() if name in takes}
            result = self.study.run(self.verb, function, **overrides)
            if "progress" not in takes:
                report(1, 1)
        return result

    def write_figure(self, draw: Callable[[], Any], path: str) -> None:
        """The run is done and saved, so a result that cannot be drawn is still reported."""
        try:
            super().write_figure(draw, path)
        except InputError as error:
            remark(f"warning: {path} was not drawn: {error}")

    def save(self, result: Any) -> tuple[Any, Path]:
        """Write the result first, so that nothing that follows can lose it."""
        dataset = results.as_dataset(result)
        dataset = dataset.assign_attrs(study=self.study.text_for(self.out), verb=self.verb)
        stem = self.free_stem(f"{self.study.name}-{self.verb}")
        self.files.append(ac.save(dataset, f"{stem}.nc", overwrite=self.overwrite))
        return dataset, stem
