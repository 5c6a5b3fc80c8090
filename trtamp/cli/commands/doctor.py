"""Say what is installed and what is missing."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.commands import Answer, Arguments


def add_options(parser: ArgumentParser) -> None:
    """It has none."""


def run(arguments: Arguments) -> Answer:
    from trtamp.cli.views import doctor_text

    facts = trtamp.doctor()
    return facts, doctor_text(facts)
