"""The option that every command which reads facts shares."""

from typing import Annotated

import typer

from fictional_knowledge import InputError
from fictional_knowledge.roles import ROLES

ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help=f"The facts' column for a role ({', '.join(ROLES)}), if it has no usual name. "
        "Write a.b for a nested one. Repeatable.",
    ),
]


def column_roles(options: list[str] | None) -> dict[str, str]:
    """Return the values of `--column` as the `columns` of `load_facts`."""
    roles: dict[str, str] = {}
    for option in options or ():
        role, equals, name = (part.strip() for part in option.partition("="))
        if not equals or role.lower() in roles:
            raise InputError(f"--column {option}: write ROLE=NAME, as in input=question, and each role once")
        roles[role.lower()] = name
    return roles
