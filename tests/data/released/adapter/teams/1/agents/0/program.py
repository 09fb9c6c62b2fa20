# EVOLVE-BLOCK-START
def spread():
    return [0.0, 0.1, 1.0]


# EVOLVE-BLOCK-END
