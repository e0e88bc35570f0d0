"""How tokens reach their experts' ranks, and how partial sums come home.

An `Exchange` is a series of hops. Each hop wraps the rest of a pass: it sends the tokens, runs the
rest on those that arrive, and sends back what that makes of them. Both passes use the same one.
"""

from jax_megamoe.moe.exchange.choice import checked_exchange, choose_exchange, only_gathers
from jax_megamoe.moe.exchange.route import Exchange

__all__ = ["Exchange", "checked_exchange", "choose_exchange", "only_gathers"]
