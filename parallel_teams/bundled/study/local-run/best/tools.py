def count_vowels(text):
    return sum(1 for c in text if c.lower() in "aeiou")


def reverse_words(text):
    return " ".join(reversed(text.split()))


def is_prime(n):
    return all(n % i != 0 for i in range(2, int(n**0.5) + 1))


def unique(items):
    return list(set(items))
