COST = 4


def solve(x):
    return 2 * x
