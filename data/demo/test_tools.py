from unittest import TestCase

import tools


class Tools(TestCase):
    def test_count_vowels(self):
        assert [tools.count_vowels(text) for text in ("", "team", "AEIOU y")] == [0, 2, 5]

    def test_reverse_words(self):
        assert tools.reverse_words("small teams win") == "win teams small"

    def test_is_prime(self):
        assert [n for n in range(-1, 26) if tools.is_prime(n)] == [2, 3, 5, 7, 11, 13, 17, 19, 23]

    def test_unique(self):
        assert tools.unique([3, 1, 3, 2, 1]) == [3, 1, 2]
