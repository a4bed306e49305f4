"""The verbs of the command line."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import adaptivectl as ac

from .. import results
from .._errors import InputError
from ._app import flag, verb
from ._job import AsJson, Files, Job, Output, Settings, as_json, parsed_settings
from ._terminal import Exit, print_table
from ._views import figures, notes

# A streamed result with more runs than this is counted, but neither loaded nor drawn.
_MOST_LOADED = 20_000_000
_CELLS_UNDER_A_PROOF = 128


Stream = Annotated[bool, flag("--stream", "Write chunks as they finish. Run again to resume.")]
Client = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Stream on the Dask scheduler at ADDRESS.")
]


def _finish(job: Job, dataset: Any, stem: Path, *said: str, **more: Callable[[], Any]) -> None:
    drawings = figures(dataset) | {f".{suffix}": draw for suffix, draw in more.items()}
    _report(job, dataset, job.write_views(dataset, stem, drawings), *said)
    if "outcome" in dataset and (dataset["outcome"] == ac.Outcome.FAILED).all():
        raise typer.Exit(Exit.NOT_ACHIEVED)


def _report(output: Output, dataset: Any, rows: list[dict[str, Any]], *said: str) -> None:
    long = ("study", "loop", "metrics", "certificate")
    attributes = {k: v for k, v in dataset.attrs.items() if k not in long}
    output.report(rows, [*said, *notes(dataset)], attributes=attributes)


def _stream(job: Job, client: str | None, **overrides: Any) -> None:
    folder = job.out / f"{job.study.name}-{job.verb}-stream"
    overrides |= {"client": client} if client else {}
    result = job.run(ac.stream, folder=folder, overwrite=job.overwrite, **overrides)
    job.files.append(folder)
    if result["outcome"].size <= _MOST_LOADED:
        _finish(job, *job.save(result.load()))
        return
    outcome, counts = result["outcome"].variable, collections.Counter[str]()
    longest = max(outcome.dims, key=outcome.sizes.__getitem__)
    step = max(1, _MOST_LOADED * outcome.sizes[longest] // outcome.size)
    for first in range(0, outcome.sizes[longest], step):
        part = outcome.isel({longest: slice(first, first + step)}).values
        counts.update({code.name.lower(): int((part == code).sum()) for code in ac.Outcome})
    job.report([dict(counts)], ["Too large to draw. Read parts of it with ac.open_stream."])


@verb("simulate chain --set controller.eta=20", "simulate cart-pendulum --animate")
def simulate(
    job: Job,
    animate: Annotated[bool, flag("--animate", "Also write an animation, as a GIF.")] = False,
) -> None:
    """Run the loop once, and plot its states, inputs, signals and weights."""
    study = job.read("simulate", ac.simulate)
    from ..results._trajectories import run_dataset

    metrics = study.arguments("simulate", run_dataset, run=None).get("metrics")
    if animate:
        ac.plots.scene_for(study.loop.plant)
    run = job.run(ac.simulate)
    dataset, stem = job.save(run_dataset(run, metrics))
    if animate:
        job.files.append(ac.plots.save_animation(ac.plots.animate(run), f"{stem}.gif"))
    _finish(job, dataset, stem)


@verb("roa chain --out results", "roa chain --share --set width=0.01")
def roa(
    job: Job,
    share: Annotated[bool, flag("--share", "Give the converged share, with its interval.")] = False,
    refine: Annotated[bool, flag("--refine", "Simulate a grid only near its edges.")] = False,
    nearest: Annotated[bool, flag("--nearest-failure", "Find the least kick that fails.")] = False,
    stream: Stream = False,
    client: Client = None,
) -> None:
    """Map the region of attraction: from which starts the loop converges."""
    if share + refine + nearest + bool(stream or client) > 1:
        raise InputError("Give only one of --share, --refine, --nearest-failure and --stream.")
    if stream or client:
        job.read("roa", ac.stream)
        _stream(job, client, metrics=None)
    elif share:
        starts = job.read("roa", ac.converged_share).arguments("roa")["starts"]
        if isinstance(starts, ac.Grid):  # an interval needs random points: take the grid's box
            starts = ac.Box({name: (v.min(), v.max()) for name, v in starts.axes.items()})
        shares = job.run(ac.converged_share, starts=starts)
        _finish(job, *job.save(shares), f"Starts: {shares.attrs['starts']}")
    elif nearest:
        job.read("roa", ac.nearest_failure)
        found = job.run(ac.nearest_failure)
        replay: Any = {"replay": functools.partial(ac.plots.trajectory, found.run)}
        _finish(job, *job.save(found), str(found), **replay if found.start else {})
    else:
        function = ac.refined_region if refine else ac.region_of_attraction
        job.read("roa", function)
        _finish(job, *job.save(job.run(function)))


@verb("basins driven-pendulum --set plant.torque=0.31")
def basins(job: Job) -> None:
    """Find the loop's attractors, and which starts reach each."""
    job.read("basins", ac.basins)
    _finish(job, *job.save(job.run(ac.basins)))


def _over_a_map(study: Any, proof: Any) -> Any:
    """The proved set over a map of its first two states, run as the study's `roa` is."""
    grid = ac.Grid(proof.plane(_CELLS_UNDER_A_PROOF))
    return ac.plots.proved_region(proof, over=study.run("roa", starts=grid, over=None))


@verb("prove chain --set seconds=20")
def prove(job: Job) -> None:
    """Prove a region of attraction by interval arithmetic. The exit code is 4 if none is."""
    study = job.read("prove", ac.prove_region)
    proof = job.run(ac.prove_region)
    sampled: Any = {"map": functools.partial(_over_a_map, study, proof)}
    said = proof.claim, proof.reason, *proof.assumptions
    _finish(
        job, *job.save(proof), *said, **sampled if {"t1", "roa"} & study.document.keys() else {}
    )
    if not proof.volume:
        raise typer.Exit(Exit.NOT_ACHIEVED)


@verb("check results/chain-prove.nc")
def check(
    result: Annotated[Path, typer.Argument(help="A saved proof.")],
    seconds: Annotated[float, typer.Option(help="The time allowed.")] = 600,
) -> None:
    """Check a saved proof again, from its file alone. It runs no model."""
    print(f"Confirmed. {ac.check_proof(result, seconds=seconds)}")


@verb("sweep chain --set 'over.controller.eta=[1, 10, 100]' --csv")
def sweep(job: Job, stream: Stream = False, client: Client = None) -> None:
    """Measure the loop over parameters and starts."""
    job.read("sweep", ac.stream if stream or client else ac.sweep)
    if stream or client:
        _stream(job, client)
    else:
        _finish(job, *job.save(job.run(ac.sweep)))


@verb("margin chain --set parameter=hardware.sample_time --set 'between=[0.01, 1]'")
def margin(job: Job) -> None:
    """Find how far a parameter, such as a delay, can go before the loop fails."""
    import numpy as np

    job.read("margin", ac.margin)
    found = job.run(ac.margin)
    dataset, stem = job.save(found)
    rows = job.write_views(dataset, stem, figures(dataset))
    if isinstance(found, ac.analysis.Margin):
        _report(job, dataset, [], repr(found))
    else:
        _report(job, dataset, rows)
    if np.isnan(found.value).all():  # the range holds no boundary
        raise typer.Exit(Exit.NOT_ACHIEVED)


@verb("trim my-study.toml --set trim.hold.speed=30")
def trim(job: Job) -> None:
    """Find the state and the input at which the plant runs steadily."""
    job.read("trim", ac.trim)
    _finish(job, *job.save(job.run(ac.trim)))


@verb("verify wing-rock --set pass_rate=0.99")
def verify(job: Job) -> None:
    """Check requirements over uncertain plants. The exit code is 4 unless all pass."""
    job.read("verify", ac.verify)
    report = job.run(ac.verify)
    worst: Any = {} if report else {"worst": lambda: ac.plots.trajectory(report.replay())}
    _finish(job, *job.save(report), report.message, **worst)
    if not report:
        raise typer.Exit(Exit.NOT_ACHIEVED)


@verb("sensitivity wing-rock --set starts.samples=4096")
def sensitivity(job: Job) -> None:
    """Rank uncertain parameters and starts by their Sobol indices."""
    job.read("sensitivity", ac.sensitivity)
    _finish(job, *job.save(job.run(ac.sensitivity)))


@verb("compare cart-pendulum --format pdf")
def compare(job: Job) -> None:
    """Run several controllers on one plant, for a table and overlaid plots."""
    job.read("compare", ac.compare)
    _finish(job, *job.save(job.run(ac.compare)))


def _few_digits(value: Any) -> str:
    import numpy as np

    digits: Any = {"float_kind": "{:.6g}".format}
    return np.array2string(value, separator=", ", threshold=20, formatter=digits)


@verb("tune cart-pendulum", "simulate results/cart-pendulum-tune.toml")
def tune(job: Job) -> None:
    """Tune gains by gradient, and write the tuned study. Ctrl-C keeps the best so far."""
    study = job.read("tune", ac.tune)
    tuned = job.run(ac.tune)
    dataset, stem = job.save(tuned)
    job.files.append(study.with_loop(tuned.loop).save(f"{stem}.toml", overwrite=job.overwrite))
    values = [f"{path} = {_few_digits(value)}" for path, value in tuned.parameters.items()]
    responses = functools.partial(ac.plots.before_and_after, tuned)
    _finish(job, dataset, stem, tuned.message, *values, responses=responses)
    if tuned.interrupted or not tuned.succeeded:
        raise typer.Exit(Exit.INTERRUPTED if tuned.interrupted else Exit.NOT_ACHIEVED)


@verb("export chain --set hardware.sample_time=0.01", "export my-study.toml --fmu")
def export(
    job: Job, fmu: Annotated[bool, flag("--fmu", "Also write an FMU, in float64.")] = False
) -> None:
    """Write the sampled law as C, with test vectors and a program that checks them."""
    study = job.read("export", ac.export_c)
    job.check_writable()
    folder = job.free_stem(f"{study.name}-c")
    exported = job.run(ac.export_c, folder=folder, overwrite=job.overwrite)
    job.files += exported.files
    if fmu:
        given = {"path": exported.files[0].with_suffix(".fmu"), "precision": "float64"}
        job.files.append(job.run(ac.export_fmu, **given, overwrite=job.overwrite))
    _finish(job, *job.save(exported), repr(exported))


@verb("fit my-study.toml", "simulate results/my-study-fit.toml")
def fit(job: Job) -> None:
    """Fit the plant to logs, and write the fitted study and plausible draws of the plant."""
    import pandas as pd

    study = job.read("fit", ac.fit)
    fitted = job.run(ac.fit)
    dataset, stem = job.save(fitted)
    values = {k: v for k, v in fitted.parameters.items() if k not in fitted.plant.state_names}
    if values:
        fitted_study = study.with_loop(study.loop.with_parameters(values))
        job.files.append(fitted_study.save(f"{stem}.toml", overwrite=job.overwrite))
        draws = pd.DataFrame(fitted.draws().columns)
        job.files.append(ac.save_csv(draws, f"{stem}.draws.csv", overwrite=job.overwrite))
    second: Any = {"validation": functools.partial(ac.plots.plot, fitted.validation)}
    _finish(job, dataset, stem, fitted.message, **second if fitted.validation else {})
    if not fitted.succeeded:
        raise typer.Exit(Exit.NOT_ACHIEVED)


@verb("reproduce single-neuron --out results")
def reproduce(
    output: Output,
    paper: Annotated[str | None, typer.Argument(help="One paper. By default, all four.")] = None,
) -> None:
    """Rerun the papers' figures and tables, and report what matches."""
    from ..engine import Execution

    with output.running("reproduce") as report:
        folder = output.free_stem(f"reproduce-{paper}" if paper else "reproduce")
        found = ac.studies.reproduce(
            paper,
            out=folder,
            overwrite=output.overwrite,
            progress=report,
            processes=Execution().thread_count,
        )
    output.files += [folder / "report.md", folder / "report.json", *map(folder.joinpath, found)]
    rows = [
        {"paper": name} | {v.value: sum(c.verdict == v for c in claims) for v in ac.studies.Verdict}
        for name, claims in found.items()
    ]
    output.report(rows)


@verb("bench", "bench my-study.toml --set 'sizes=[100, 10000]'")
def bench(
    files: Files,
    study: Annotated[str, typer.Argument(help="The study whose map is timed.")] = "chain",
    settings: Settings = None,
) -> None:
    """Time this computer's devices, engines and precisions against the batch size."""
    job = Job(**dataclasses.asdict(files), source=study, settings=settings)
    job.stdout = files.stdout
    job.read("bench", ac.bench)
    dataset, stem = job.save(job.run(ac.bench))
    text = as_json(dataset.to_dict())
    job.files.append(results.write_atomically(f"{stem}.json", text, overwrite=job.overwrite))
    _finish(job, dataset, stem)


@verb("plot results/chain-roa.nc --format pdf --csv")
def plot(
    files: Files,
    result: Annotated[Path, typer.Argument(help="A saved result.")],
    x: Annotated[str | None, typer.Option(help="What a map or a curve has across.")] = None,
    y: Annotated[str | None, typer.Option(help="What a map has upwards.")] = None,
    colour: Annotated[str | None, typer.Option(help="The metric that shades a map.")] = None,
    signal: Annotated[list[str] | None, typer.Option(help="A signal to draw. Repeatable.")] = None,
) -> None:
    """Draw a saved result again, or export it to CSV. It runs no model."""
    dataset = ac.load(result)
    drawings = figures(dataset, x=x, y=y, colour=colour, signals=signal)
    files.check_writable()
    files.report(files.write_views(dataset, files.free_stem(f"{result.stem}-plot"), drawings))


@verb("schema")
def schema() -> None:
    """Print the study format as a JSON Schema, for an editor."""
    import json

    from ..studies._schema import study_schema

    print(json.dumps(study_schema()))


@verb("list", name="list")
def list_studies(json: AsJson = False) -> None:
    """List the shipped studies."""
    studies = ac.studies.shipped_studies()
    if json:
        print(as_json(studies))
    else:
        print_table(["study", "description"], [list(pair) for pair in studies.items()])


@verb("show chain --out my-study.toml", "show results/chain-roa.nc")
def show(
    study: Annotated[str, typer.Argument(help="A study, or a result whose study is wanted.")],
    settings: Settings = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it here.")] = None,
    json: AsJson = False,
    overwrite: Annotated[bool, flag("--overwrite", "Replace the file.")] = False,
) -> None:
    """Print a study, to start your own from."""
    if study.endswith(".nc"):
        if not (text := ac.load(study).attrs.get("study")):
            raise InputError(
                f"{study} was not made from a study. Its attribute `loop` has its loop."
            )
        found = ac.studies.Study(text, study, Path(study).parent)
    else:
        found = ac.load_study(study)
    if settings:
        found = found.updated(parsed_settings(settings))
        found.loop  # noqa: B018 - checks what was set
    if out is not None:
        if out.is_dir() or not out.suffix:
            out /= f"{found.name}.toml"
        print(f"wrote {found.save(out, overwrite=overwrite)}")
    else:
        print(as_json(found.document) if json else found.text_for(Path()).rstrip())
