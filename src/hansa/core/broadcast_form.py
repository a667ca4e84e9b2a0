"""Broadcast form: a computation that aggregates nothing, as one function for the server and one for a client."""

from __future__ import annotations

from hansa.core import forms, types
from hansa.core.computation import Computation
from hansa.core.forms import Cut, FormError
from hansa.core.graph import operator
from hansa.core.types import CLIENTS
from hansa.core.value import Value, zip_at

_SIGNATURE = "(<S@SERVER,{D}@CLIENTS> -> {R}@CLIENTS)"


class BroadcastForm:
    """`server_context: S -> C` and `client_processing: <C,D> -> R`, which may also take the client's number."""

    @operator
    def __init__(self, server_context: Computation, client_processing: Computation) -> None:
        forms.require_unplaced({"server_context": server_context, "client_processing": client_processing})
        self.server_context, self.client_processing = server_context, client_processing
        self._state = forms.parameter_at(0, "server_context", server_context)
        self._data = forms.parameter_at(1, "client_processing", client_processing)
        forms.require_takes("server_context", server_context, self._state[1])
        arguments = [server_context.result, self._data[1], *forms.client_types(client_processing)]
        forms.require_takes("client_processing", client_processing, *arguments)

    @classmethod
    @operator
    def from_computation(cls, computation: Computation) -> BroadcastForm:
        """Cuts a computation where the server's message crosses to the clients."""
        cut = Cut(computation, _SIGNATURE)
        if types.placement_of(computation.result) is not CLIENTS:
            raise FormError(f"the form is for {_SIGNATURE}; this is {computation.signature}")
        if cut.reductions:
            raise FormError(f"broadcast form has no aggregation, but {cut.reductions[0].inputs[0].type} is aggregated")
        client_side = cut.client_side("client_processing", cut.results[0], data_first=False)
        return cls(cut.server_side("server_context"), client_side)

    @operator
    def to_computation(self) -> Computation:
        """Joins the functions into a computation of the server's value and the clients' data."""

        def body(state: Value, data: Value) -> Value:
            context = forms.broadcast_context(self.server_context, state)
            return zip_at(forms.call_at_clients(self.client_processing, context, data), CLIENTS)

        return forms.define_round(body, self._state, self._data, "broadcast_form")
