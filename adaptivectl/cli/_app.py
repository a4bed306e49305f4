"""The application, and how a function becomes one of its verbs."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ._terminal import plain_errors

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def verb(*examples: str, name: str | None = None) -> Callable[[Callable[..., None]], None]:
    """Add a verb. If its first argument is an `Output`, each field of that becomes an option."""

    def register(function: Callable[..., None]) -> None:
        own = list(inspect.signature(function).parameters.values())
        bundle = (
            own.pop(0).annotation if own and dataclasses.is_dataclass(own[0].annotation) else None
        )
        shared = list(inspect.signature(bundle).parameters.values()) if bundle else []

        @functools.wraps(function, assigned=("__name__", "__doc__"))
        def command(**given: Any) -> None:
            first = [bundle(**{p.name: given.pop(p.name) for p in shared})] if bundle else []
            # What a model prints is kept out of the results.
            with plain_errors(), contextlib.redirect_stdout(sys.stderr if bundle else sys.stdout):
                function(*first, **given)

        ordered = [*own, *(p for p in shared if p.kind is p.KEYWORD_ONLY)]
        ordered += [p for p in shared if p not in ordered]
        command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [p.replace(kind=p.KEYWORD_ONLY) for p in ordered]
        )
        command.__annotations__ = {p.name: p.annotation for p in ordered}
        lines = "\n".join(f"  adaptivectl {example}" for example in examples)
        app.command(name, short_help=function.__doc__, epilog=f"\b\nExample:\n{lines}")(command)

    return register


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"adaptivectl {importlib.metadata.version('adaptivectl')}")
        raise typer.Exit


@app.callback(
    epilog="\b\nExample:\n  adaptivectl roa chain --out results\n\n"
    "Exit codes: 0 done; 1 unexpected error; 2 bad input; 3 error in your model; "
    "4 ran, but did not achieve what was asked; 130 interrupted."
)
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate, map, compare and tune adaptive control loops."""
