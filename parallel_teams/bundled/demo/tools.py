def count_vowels(text):
    """The number of vowels in text, in upper or lower case."""


def reverse_words(text):
    """The words of text in reverse order, joined by spaces."""


def is_prime(n):
    """Whether the integer n is prime."""


def unique(items):
    """A list of the items without repeats, in their first order."""
