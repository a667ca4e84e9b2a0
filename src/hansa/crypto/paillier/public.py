"""What anyone can do with ciphertexts: add them, and pack many into one."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gmpy2 import mpz, powmod

from hansa.errors import InputError

LEAST_BITS, MOST_BITS = 2048, 4096
_WINDOW = 6


def require_key_bits(bits: int) -> None:
    if not LEAST_BITS <= bits <= MOST_BITS:
        raise InputError(f"a Paillier key must have {LEAST_BITS} to {MOST_BITS} bits, not {bits}")


@dataclass(frozen=True)
class PublicKey:
    n: int

    def __post_init__(self) -> None:
        require_key_bits(self.n.bit_length())
        if self.n < 0 or math.gcd(self.n, math.factorial(1000)) > 1:
            raise InputError("a Paillier key must be a product of large primes")

    @cached_property
    def square(self) -> mpz:
        return mpz(self.n) ** 2

    @cached_property
    def size(self) -> int:
        """The bytes of one ciphertext."""
        return -(-self.n.bit_length() // 4)

    def read(self, ciphertexts: bytes) -> list[mpz]:
        size = self.size
        return [mpz.from_bytes(ciphertexts[start : start + size]) for start in range(0, len(ciphertexts), size)]

    def write(self, ciphertexts: Iterable[mpz]) -> bytes:
        return b"".join(ciphertext.to_bytes(self.size) for ciphertext in ciphertexts)

    def accepts(self, ciphertexts: bytes) -> bool:
        return len(ciphertexts) % self.size == 0 and all(0 < each < self.square for each in self.read(ciphertexts))

    def add_by_group(self, ciphertexts: bytes, groups: Sequence[Iterable[int]], count: int) -> bytes:
        """Gives `count` sums. Each ciphertext is added to all of its groups."""
        sums, square = [mpz(1)] * count, self.square
        for ciphertext, own in zip(self.read(ciphertexts), groups, strict=True):
            for group in own:
                sums[group] = sums[group] * ciphertext % square
        return self.write(sums)

    def add_ranges(self, ciphertexts: bytes, sums: Iterable[Iterable[tuple[int, int]]]) -> bytes:
        """Each sum is a list of ranges, as their first and last position. Ranges that begin alike share their work."""
        each, square = self.read(ciphertexts), self.square
        running: dict[int, list[mpz]] = {}

        def added(first: int, last: int) -> mpz:
            known = running.setdefault(first, [each[first]])
            for ciphertext in each[first + len(known) : last + 1]:
                known.append(known[-1] * ciphertext % square)
            return known[last - first]

        return self.write(math.prod(added(*span) for span in ranges) % square for ranges in sums)

    def slots(self, width: int) -> int:
        """How many numbers of `width` bits fit in one plaintext."""
        return (self.n.bit_length() - 1) // width

    def pack(self, ciphertexts: bytes, width: int) -> bytes:
        """Joins each run of `slots(width)` plaintexts into one, the first in the lowest bits, under fresh randomness.

        Without that randomness the key holder, who knows every ciphertext's own, could tell which ones were added.
        """
        each, slots = self.read(ciphertexts), self.slots(width)
        return self.write(self._joined(each[start : start + slots], width) for start in range(0, len(each), slots))

    def _joined(self, ciphertexts: Sequence[mpz], width: int) -> mpz:
        """Computes r^n times each c[i]^(2^(i * width)). All the powers share one chain of squarings (Straus)."""
        square, r = self.square, mpz(1 + secrets.randbelow(self.n - 1))
        odd_powers = {digit: powmod(r, digit, square) for digit in range(1, 2**_WINDOW, 2)}
        factors = [(place, odd_powers[digit]) for place, digit in self._digits]
        factors += [(slot * width, ciphertext) for slot, ciphertext in enumerate(ciphertexts)]
        factors.sort(key=lambda factor: -factor[0])
        product, reached = mpz(1), factors[0][0]
        for place, factor in factors:
            for _ in range(reached - place):
                product = product * product % square
            product, reached = product * factor % square, place
        return product

    @cached_property
    def _digits(self) -> list[tuple[int, int]]:
        """Writes n as a sum of digit * 2^place, with few digits, all odd."""
        digits, place = [], 0
        while rest := self.n >> place:
            if rest & 1:
                digits.append((place, rest % 2**_WINDOW))
            place += _WINDOW if rest & 1 else 1
        return digits
