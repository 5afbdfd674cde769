"""Size measurement options, shared by `predict` and `watch`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sortline.errors import SortlineError

if TYPE_CHECKING:
    from sortline.inference.measurement import SizeEstimator

MmPerPxOption = Annotated[
    str | None,
    typer.Option(metavar="X", help="Measure each item. Millimetres in a pixel; X:Y if they differ."),
]
LengthOption = Annotated[
    str | None, typer.Option(metavar="MIN:MAX", help="Reject other lengths. `20:` and `:35` set one limit.")
]
WidthOption = Annotated[str | None, typer.Option(metavar="MIN:MAX", help="Reject other widths.")]
AreaOption = Annotated[str | None, typer.Option(metavar="MIN:MAX", help="Reject other areas.")]


def build_size_estimator(
    mm_per_px: str | None, length: str | None, width: str | None, area: str | None
) -> SizeEstimator | None:
    from sortline.inference.measurement import SIZE_NAMES, SizeEstimator, SizeLimits

    option_values = zip(SIZE_NAMES, (length, width, area), strict=True)
    limits: SizeLimits = {name: _parse_limits(name, text) for name, text in option_values if text is not None}
    return SizeEstimator.from_scale(None if mm_per_px is None else _parse_scale(mm_per_px), limits)


def _parse_scale(text: str) -> list[float]:
    """Parse `X` or `X:Y`. A comma is no separator, because a decimal comma would parse as two numbers."""
    try:
        return [float(part) for part in text.split(":")]
    except ValueError:
        raise SortlineError(f"--mm-per-px must be a number such as 0.25, not '{text}'.") from None


def _parse_limits(name: str, text: str) -> tuple[float | None, float | None]:
    try:
        minimum, maximum = (float(part) if part.strip() else None for part in text.split(":"))
    except ValueError:
        option = name.replace("_", "-")
        raise SortlineError(f"--{option} must look like 20:35, 20.5: or :35, not '{text}'.") from None
    return minimum, maximum
