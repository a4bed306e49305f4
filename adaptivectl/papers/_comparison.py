"""What a paper's module returns: claims with their verdicts, figures and tables."""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Verdict(enum.StrEnum):
    """How a computed result stands to a published one."""

    MATCHES = "matches"
    DIFFERS = "differs"
    CANNOT_BE_COMPARED = "cannot be compared"


def as_text(value: Any) -> str:
    """A number to six figures, or text as it is."""
    value = _plain(value)
    return value if isinstance(value, str) else f"{value:.6g}"


def _plain(value: Any) -> float | str:
    if isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else "undefined"


@dataclasses.dataclass(frozen=True)
class Claim:
    """One published result beside ours.

    **Attributes:** `source`, its place in the paper; `quantity`; `published` and `computed`,
    each a number or text; `criterion`, the test that gave the `verdict`; `reason`.

    In the constructors, `note` adds to the reason. It must be true whatever the verdict.
    """

    source: str
    quantity: str
    published: float | str
    computed: float | str
    criterion: str
    verdict: Verdict
    reason: str

    @classmethod
    def near(
        cls,
        source: str,
        quantity: str,
        published: float,
        computed: Any,
        *,
        share: float = 0.0,
        margin: float = 0.0,
        note: str = "",
    ) -> Self:
        """It matches if ours is within `share` of the published value, plus `margin`."""
        gap = float(computed) - published
        bounds = [f"{100 * share:g}%"] * bool(share) + [f"{margin:g}"] * bool(margin or not share)
        size = f"{100 * abs(gap / published):.3g}%" if share and published else f"{abs(gap):.3g}"
        reason = f"Ours is {size} {'higher' if gap > 0 else 'lower'}." if gap else "They are equal."
        return cls.that(
            source,
            quantity,
            published,
            computed,
            holds=abs(gap) <= share * abs(published) + margin,
            criterion=f"within {' plus '.join(bounds)}",
            note=f"{reason if math.isfinite(gap) else 'Ours is undefined.'} {note}",
        )

    @classmethod
    def inside(
        cls,
        source: str,
        quantity: str,
        published: tuple[float, float],
        computed: Any,
        *,
        note: str = "",
    ) -> Self:
        """It matches if ours, a number or a (low, high) pair, lies in the published range."""
        low, high = map(float, computed if isinstance(computed, tuple) else (computed, computed))
        holds = published[0] <= low and high <= published[1]
        return cls.that(
            source,
            quantity,
            f"{published[0]:g} to {published[1]:g}",
            f"{low:.4g} to {high:.4g}" if isinstance(computed, tuple) else low,
            holds=holds,
            criterion="inside the published range",
            note=f"Ours {'is' if holds else 'is not'} inside it. {note}",
        )

    @classmethod
    def that(
        cls,
        source: str,
        quantity: str,
        published: Any,
        computed: Any,
        *,
        holds: Any,
        criterion: str,
        note: str = "",
    ) -> Self:
        """A statement, such as a ranking. `holds` is `criterion`, worked out from our runs."""
        verdict = Verdict.MATCHES if holds else Verdict.DIFFERS
        reason = note.strip() or f"The criterion {'is' if holds else 'is not'} met."
        values = _plain(published), _plain(computed)
        return cls(source, quantity, *values, criterion, verdict, reason)

    @classmethod
    def incomparable(
        cls, source: str, quantity: str, published: Any, computed: Any, *, reason: str
    ) -> Self:
        """A result that the paper says too little about for any criterion."""
        values = _plain(published), _plain(computed)
        return cls(source, quantity, *values, "none", Verdict.CANNOT_BE_COMPARED, reason)


class Table(NamedTuple):
    """Rows of numbers or text, with one entry for each of `columns`."""

    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Comparison(NamedTuple):
    """Everything that is reproduced of one paper.

    The keys of `figures` and `tables` name their files, as in "figure-04" and "table-5". A
    figure's caption is its `suptitle`.
    """

    title: str
    claims: Sequence[Claim]
    figures: Mapping[str, "Figure"]
    tables: Mapping[str, Table]
