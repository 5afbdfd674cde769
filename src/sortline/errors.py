"""Exceptions that the CLI prints as a short message, without a traceback."""

import difflib
from collections.abc import Iterable


class SortlineError(Exception):
    """An error that the user must fix, such as invalid input. The message gives the cause and the remedy.

    Attributes:
        exit_code: Exit status of a command that fails with this error.

    Example:
        >>> try:
        ...     detector = sortline.Detector("missing.onnx")
        ... except sortline.SortlineError as error:
        ...     print(error)
    """

    exit_code = 2


class TransientError(SortlineError):
    """An error that may not recur, such as an unreachable server. Scheduled runs retry after it."""

    exit_code = 75


def format_choice_hint(user_value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `user_value`, or else lists them all."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close_matches = difflib.get_close_matches(user_value.lower(), by_lower_case, n=1, cutoff=0.5)
    if close_matches:
        return f"Did you mean '{by_lower_case[close_matches[0]]}'?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
