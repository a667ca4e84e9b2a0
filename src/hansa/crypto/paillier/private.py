"""What the key holder can do: decrypt, and encrypt much faster than others can.

A ciphertext is (1 + mn) r^n modulo n^2 for a random r. Modulo p^2, the values of r^n are a cyclic group of order p - 1,
so a random power of one generator serves as well, and likewise for q. The base is fixed, so its powers come from a
table. The exponents are short, which adds an assumption to Paillier's own: docs/secureboost.md states it.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from gmpy2 import invert, is_prime, mpz, powmod

from hansa.crypto.paillier.public import LEAST_BITS, PublicKey, require_key_bits

_COFACTOR_BITS = 24


@dataclass(frozen=True)
class Prime:
    """A secret prime, and a random primitive root of it."""

    value: int = field(repr=False)
    root: int = field(repr=False)

    @classmethod
    def generate(cls, bits: int) -> Prime:
        """Finds p = 2kl + 1 for a large prime l and a small k, as only the factors of p - 1 can prove a root primitive.

        The top two bits are set, so that a product of two such primes has all their bits.
        """
        large = _random_prime(bits - _COFACTOR_BITS)
        least, beyond = (3 << bits - 2) // (2 * large) + 1, (1 << bits) // (2 * large)
        while not is_prime(p := 2 * large * (least + secrets.randbelow(beyond - least)) + 1):
            pass
        factors = {large, *_prime_factors((p - 1) // large)}
        while True:  # the least root would be a small number that anyone can guess
            root = 2 + secrets.randbelow(p - 2)
            if all(powmod(root, (p - 1) // factor, p) != 1 for factor in factors):
                return cls(p, root)


@dataclass(frozen=True)
class PrivateKey:
    p: Prime
    q: Prime

    @classmethod
    def generate(cls, bits: int = LEAST_BITS) -> PrivateKey:
        require_key_bits(bits)
        return cls(Prime.generate(bits // 2), Prime.generate(bits - bits // 2))

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.p.value * self.q.value)

    def encrypt(self, plaintexts: Sequence[int]) -> bytes:
        """Plaintexts count modulo n, so they may be negative."""
        public, (at_p, at_q) = self.public, _tables(self)
        lift, messages = invert(at_p.square, at_q.square), [1 + each * mpz(public.n) for each in plaintexts]
        halves = zip(at_p.randomise(messages), at_q.randomise(messages), strict=True)
        return public.write(low + (high - low) * lift % at_q.square * at_p.square for low, high in halves)

    def decrypt(self, ciphertexts: bytes) -> list[int]:
        p, q, each = mpz(self.p.value), mpz(self.q.value), self.public.read(ciphertexts)
        lift = invert(p, q)
        halves = zip(_decrypted(each, p, q), _decrypted(each, q, p), strict=True)
        return [int(low + (high - low) * lift % q * p) for low, high in halves]


def _decrypted(ciphertexts: list[mpz], prime: mpz, other: mpz) -> list[mpz]:
    """Gives the plaintexts modulo one prime: c^(p-1) is 1 - mqp modulo p^2."""
    scale = invert(-other, prime)
    return [powmod(ciphertext, prime - 1, prime**2) // prime * scale % prime for ciphertext in ciphertexts]


class Table:
    """The powers of a generator of the n-th residues modulo p^2, in one row for each byte of an exponent."""

    def __init__(self, prime: Prime, exponent_bytes: int) -> None:
        self.square, self._rows = mpz(prime.value) ** 2, []
        base = powmod(prime.root, prime.value, self.square)
        for _ in range(exponent_bytes):
            *row, base = accumulate([base] * 256, lambda power, base: power * base % self.square, initial=mpz(1))
            self._rows.append(row)

    def randomise(self, values: list[mpz]) -> list[mpz]:
        """Multiplies each value by a power of its own. Going row by row keeps the row in the processor's cache."""
        square = self.square
        for row in self._rows:
            digits = secrets.token_bytes(len(values))
            values = [value * row[digit] % square for value, digit in zip(values, digits, strict=True)]
        return values


@lru_cache(maxsize=1)  # a worker is sent the key with every task
def _tables(key: PrivateKey) -> tuple[Table, Table]:
    """An exponent has an eighth of the key's bits: more than twice its strength, even with the cofactor's taken off."""
    exponent_bytes = -(-key.public.n.bit_length() // 64)
    return Table(key.p, exponent_bytes), Table(key.q, exponent_bytes)


def _random_prime(bits: int) -> int:
    while not is_prime(candidate := secrets.randbits(bits) | 1 << bits - 1 | 1):
        pass
    return candidate


def _prime_factors(number: int) -> set[int]:
    factors, divisor = set(), 2
    while divisor**2 <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.add(divisor)
            number //= divisor
    return factors | {number}
