"""Scores a fit. Agents see only instruction.md and workspace/, never this file or truth.json."""

import json
import math
from pathlib import Path
from typing import Any

import parallel_teams as pt

TRUTH = json.loads((Path(__file__).parent / "truth.json").read_text())


def curve(p: dict[str, float], t: float) -> float:
    return p["amplitude"] * math.exp(-p["damping"] * t) * math.cos(p["frequency"] * t + p["phase"])


def verify(submission: Any) -> float:
    # Live scores use the first 6 seconds, and the one held-out scoring uses the next 6.
    times = [(6 if submission.holdout else 0) + 0.03 * (i + 0.5) for i in range(200)]
    try:
        answer = json.loads((submission.path / "answer.json").read_text())
        errors = [curve(answer, t) - curve(TRUTH, t) for t in times]
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise pt.Invalid(f"answer.json needs a number for each of {', '.join(TRUTH)}.") from error
    return math.hypot(*errors) / math.sqrt(len(errors))
