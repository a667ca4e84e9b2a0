"""The commands that make and manage identities."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from hansa.cli.console import say
from hansa.cli.options import Repeatable
from hansa.errors import InputError

Each = Annotated[list[str], Parameter(consume_multiple=False)]

app = App(name="keys", help="Add, renew or revoke a site, or make its key where it is used.")


def provision(keys: Path, /, *, hub: Each, site: Each) -> None:
    """Make the identities of a new federation, all in one folder.

    Args:
        keys: Gets a folder each for the authority, the hub and the sites.
        hub: The host name or address at which sites reach the party that listens. May be repeated.
        site: A site's name. May be repeated.
    """
    from hansa.wire import authority

    authority.provision(keys, hub=hub, sites=site)
    say(f"Give each party its own folder of {keys}. Keep {keys / 'authority'} safe, and off the hub's machine.")


@app.command(sort_key=1)
def add(keys: Path, site: str, /) -> None:
    """Add a site to a folder that `provision` made."""
    from hansa.wire import authority

    authority.add_site(keys, site)
    say(f"Give {keys / site} to the site. {_roster_advice(keys)}")


@app.command(sort_key=2)
def renew(keys: Path, name: str, /, *, out: Path | None = None, host: Repeatable = None) -> None:
    """Give a site, or the hub, a new certificate for its key.

    Args:
        keys: The folder that holds the authority.
        name: A site, or hub.
        out: Write the certificate here, for `keys install` where the key is. By default it goes into KEYS.
        host: For the hub, where sites reach it from now on. May be repeated.
    """
    from hansa.wire import authority, identity_files

    if out:
        _require_free(out)
        identity_files.write_document(out, authority.Authority(keys / "authority").renew(name, hosts=host or ()))
        authority.update_hub(keys)
    else:
        authority.renew_member(keys, name, hosts=host or ())
    say(f"Give {out or keys / name} to {name}. {_roster_advice(keys)}")


@app.command(sort_key=3)
def revoke(keys: Path, site: str, /) -> None:
    """End a site's certificates."""
    from hansa.wire import authority

    authority.revoke_site(keys, site)
    say(f"{site} is revoked. {_roster_advice(keys)}")


@app.command(sort_key=4)
def authority(keys: Path, /) -> None:
    """Start a federation whose parties all make their own keys."""
    from hansa.wire.authority import Authority

    say(f"The federation's fingerprint is {Authority.create(keys / 'authority').federation}")


@app.command(sort_key=5)
def request(identity: Path, name: str, /) -> None:
    """Make a key in a new folder, and a request to have it signed.

    Args:
        identity: The folder. The key never leaves it.
        name: The site's name, or hub.
    """
    from hansa.wire import authority, identity_files

    authority.make_request(identity, name)
    say(f"Send {identity / identity_files.REQUEST} to whoever holds the federation's authority.")


@app.command(sort_key=6)
def sign(keys: Path, request: Path, /, *, out: Path, host: Repeatable = None, new_key: bool = False) -> None:
    """Admit the party that made a request.

    Args:
        keys: The folder that holds the authority.
        request: The request. Make sure that it is from whom it says.
        out: The answer to write.
        host: For the hub, where sites reach it. May be repeated.
        new_key: The request is from a member that is changing its key.
    """
    from hansa.wire import authority, certificates, identity_files

    _require_free(out)
    signer = authority.Authority(keys / "authority")
    answer = signer.sign(
        identity_files.read_document(request, identity_files.Request), hosts=host or (), new_key=new_key
    )
    identity_files.write_document(out, answer)
    authority.update_hub(keys)
    name = certificates.name_in(certificates.parse(answer.certificate))
    say(f"Send {out} to {name}, and by another route the fingerprint {signer.federation}. {_roster_advice(keys)}")


@app.command(sort_key=7)
def install(identity: Path, answer: Path, /, *, federation: str | None = None) -> None:
    """Complete or renew an identity with the authority's answer.

    Args:
        identity: The folder that `keys request` made.
        answer: What `keys sign` or `keys renew` wrote.
        federation: Refuse an answer from any authority but the one with this fingerprint.
    """
    from hansa.wire import authority, identity_files

    authority.install(identity, identity_files.read_document(answer, identity_files.Answer), federation=federation)
    say(f"{identity} is ready.")


@app.command(sort_key=8)
def roster(hub: Path, roster: Path, /) -> None:
    """Tell the hub who has joined or been revoked. A running hub follows at once.

    Args:
        hub: The hub's identity.
        roster: The authority's roster.json.
    """
    from hansa.wire import authority, identity_files

    authority.install_roster(hub, identity_files.read_document(roster, identity_files.Roster))
    say(f"{hub} has the new roster.")


def _require_free(out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} already exists; choose another --out")


def _roster_advice(keys: Path) -> str:
    return f"A hub on another machine needs {keys / 'authority/roster.json'}, through `hansa keys roster`."
