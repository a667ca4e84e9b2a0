"""The setting that makes a job's sums secure."""

from __future__ import annotations

from dataclasses import dataclass

from hansa.errors import InputError, require_count

TWO_SITES = "with only two sites in a secure sum, each can work out the other's values from the total"


@dataclass(frozen=True)
class Secure:
    """Secure aggregation for every sum of a job. `secure=True` is short for `Secure()`.

    `quorum` is the fewest sites over which a sum may be opened. Each site enforces it from its own copy of the job.
    Without one, a coordinator opens sums of three sites or more unless there are only two, and a site enforces two.
    A site also refuses a sum in which a coordinator that lies, and `colluders` sites, could single it out.
    """

    quorum: int | None = None
    colluders: int = 0

    def __post_init__(self) -> None:
        require_count("colluders", self.colluders, least=0)
        if self.quorum is not None:
            require_count("quorum", self.quorum, least=2)

    @staticmethod
    def of(setting: bool | Secure) -> Secure | None:
        if not isinstance(setting, bool | Secure):
            raise InputError(f"`secure` must be True, False or a hansa.Secure, not {setting!r}")
        return Secure() if setting is True else setting or None

    @property
    def enforced(self) -> int:
        """The quorum that holds whatever a coordinator says of the number of sites."""
        return self.quorum or 2

    def least_among(self, sites: int) -> int:
        """Gives the quorum for a federation or cohort, and refuses one that could never meet it."""
        if sites < self.enforced:
            raise InputError(
                f"a secure sum hides a site only among others: it needs {self.enforced} sites, and has {sites}; "
                "add sites, or do without `secure`"
            )
        return self.quorum or min(sites, 3)

    def notice(self, sites: int) -> str | None:
        """Says what is weaker than usual among so many sites."""
        return TWO_SITES if self.least_among(sites) == 2 else None
