"""The polyomino checker against pictures and published counts, and the limits on a program."""

import subprocess
import sys
from itertools import product
from math import factorial
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import parallel_teams as pt
from parallel_teams.tasks import polyomino
from parallel_teams.tasks.polyomino import STARTER, density, make_cases, read_pieces

CORNERS = "2\n" + "3\n0 0\n1 0\n0 1\n" * 2


def picture(piece):
    """The piece as it looks on paper, with y upwards."""
    x, y = np.transpose(piece)
    grid = np.zeros((y.max() + 1, x.max() + 1), int)
    grid[y, x] = 1
    return grid[::-1]


def paint(pieces, width, height, moves):
    """The density or None, by turning pictures about their centres with numpy."""
    centre = 40
    board = np.zeros((2 * centre + 1,) * 2, int)
    for piece, (right, up, turns, mirrored) in zip(pieces, moves, strict=True):
        sheet = np.zeros_like(board)
        rows, columns = (small := picture(piece)).shape
        sheet[centre + 1 - rows : centre + 1, centre : centre + columns] = small
        sheet = np.rot90(np.fliplr(sheet) if mirrored else sheet, -turns)
        board += np.roll(sheet, (-up, right), (0, 1))
    inside = board[centre + 1 - height : centre + 1, centre : centre + width]
    return inside.mean() if inside.sum() == board.sum() and board.max() == 1 else None


def checked(case, output):
    try:
        return density(case, output)
    except pt.Invalid:
        return None


def test_the_checker_agrees_with_painting():
    random, valid = np.random.RandomState(0), 0
    for case in make_cases(0, "public", (2,) * 1500):
        width, height = random.randint(9, 16, 2)
        moves = random.randint(0, [width, height, 4, 2], (2, 4))
        expected = paint(read_pieces(case), width, height, moves)
        assert checked(case, " ".join(map(str, [width, height, *moves.flat]))) == expected
        valid += expected is not None
    assert 100 < valid < 1400


@pytest.mark.parametrize(("width", "height", "tilings"), [(2, 2, 2), (3, 2, 3)])
def test_the_checker_accepts_each_domino_tiling_and_no_other(width, height, tilings):
    """A strip of 2 by n has Fibonacci many tilings, and each domino has 4 poses in its place."""
    n = width * height // 2
    case = f"{n}\n" + "2\n0 0\n1 0\n" * n
    poses = [" ".join(map(str, p)) for p in product(range(width), range(height), range(4), (0, 1))]
    poses = [pose for pose in poses if checked("1 2 0 0 1 0", f"{width} {height} {pose}")]
    outputs = (f"{width} {height} {' '.join(moves)}" for moves in product(poses, repeat=n))
    assert sum(checked(case, output) == 1 for output in outputs) == tilings * factorial(n) * 4**n


@pytest.mark.parametrize(
    ("output", "why"),
    [
        ("", "exactly 10 integers"),
        ("2 3  0 0 0 0", "exactly 10 integers"),
        ("2 3  0 0 0 0  1 2 2 0  Ratio: 1", "exactly 10 integers"),
        *(
            (f"2 {height}  0 0 0 0  1 2 2 0", "exactly 10 integers")
            for height in ("3.0", "nan", "0_3", "\N{ARABIC-INDIC DIGIT THREE}", 2**64 + 3)
        ),
        ("2 3  0 0 4 0  1 2 2 0", "R must be"),
        ("2 3  0 0 0 0  1 2 -2 0", "R must be"),
        ("2 3  0 0 0 2  1 2 2 0", "F must be"),
        ("0 0  0 0 0 0  1 2 2 0", "outside"),
        ("-2 -3  -2 -3 0 0  -1 -1 2 0", "outside"),
        ("2 2  0 0 0 0  1 2 2 0", "outside"),
        ("2 3  0 0 0 0  1 1 2 0", "overlap"),
    ],
)
def test_a_wrong_packing_is_refused(output, why):
    with pytest.raises(pt.Invalid, match=why):
        density(CORNERS, output)


def test_the_pieces_are_as_the_instruction_says():
    pieces = read_pieces(make_cases(0, "live", (500,))[0])
    assert len(pieces) == 500
    assert 8 < np.mean([len(piece) for piece in pieces]) < 10
    for piece in pieces:
        assert picture(piece).sum() == len(piece) <= 10
        assert ndimage.label(picture(piece))[1] == 1
        assert np.min(piece, axis=0).tolist() == [0, 0]


def test_agents_get_neither_the_hidden_cases_nor_the_generator():
    files = polyomino.build(size="small").workspace
    live, held_out = (make_cases(0, use, (25, 50)) for use in ("live", "held out"))
    assert len({*live, *held_out, files["cases/0025.txt"], files["cases/0050.txt"]}) == 6
    assert "random" not in files["check.py"]


def attempt(first):
    """The verdict on the starter, when it does this first."""
    headers = "".join(f"#include <{name}.h>\n" for name in ("stdlib", "unistd", "sys/stat"))
    Path("solution.cpp").write_text(headers + STARTER.replace("main() {", f"main() {{ {first};"))
    return pt.verify("polyomino:size=small", ".")


@pytest.mark.tasks
@pytest.mark.parametrize(
    "first",
    [
        "if (fork() >= 0 || vfork() >= 0) abort()",
        "void* volatile most = malloc(200 << 20); void* volatile more = malloc(60 << 20);"
        "if (!most || more) abort()",
        'if (mkdir("note", 0700) || mkdir("/tmp/note", 0700)) abort()',
    ],
    ids=["no processes", "the memory limit", "nothing is left from the last case"],
)
def test_the_limits_hold(first):
    assert (verdict := attempt(first)).status == "valid", verdict


@pytest.mark.tasks
def test_a_program_cannot_put_a_case_in_its_feedback():
    verdict = attempt('puts("4242"); fputs("4242", stderr); return 42')
    assert "did not return 0" in verdict.feedback
    assert "42" not in verdict.feedback


@pytest.mark.tasks
def test_the_compilers_complaint_is_passed_on():
    assert "misspelt" in attempt("misspelt()").feedback


@pytest.mark.tasks
def test_the_local_check_fails_as_the_verifier_does():
    polyomino.build(size="small").init_workspace(folder := Path("workspace"))
    (folder / "solution.cpp").write_text(STARTER.replace("left[i]);", "0);"))
    local = subprocess.run([sys.executable, "check.py"], cwd=folder, capture_output=True, text=True)
    assert local.returncode == 1
    assert "Two pieces overlap" in local.stderr
    assert "Two pieces overlap" in pt.verify("polyomino:size=small", folder).feedback
