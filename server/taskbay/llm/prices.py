"""What a reply costs, in US dollars: by the user's own price, or by the table that genai-prices ships."""

import math
from dataclasses import dataclass
from urllib.parse import urlsplit

from taskbay.llm.replies import Reply
from taskbay.model import InputError


@dataclass(frozen=True)
class Price:
    """For a million tokens."""

    input: float
    output: float
    cached: float

    @classmethod
    def parse(cls, text: str, name: str = "--price") -> "Price":
        """Of `IN,OUT` or `IN,OUT,CACHED`. Without the third, cached tokens cost as much as other input."""
        try:
            rates = [float(part) for part in text.split(",")]
        except ValueError:
            rates = []
        if len(rates) not in (2, 3) or not all(0 <= rate < math.inf for rate in rates):
            raise InputError(
                f"{name} takes IN,OUT or IN,OUT,CACHED in dollars a million tokens, not {text!r}"
            )
        return cls(rates[0], rates[1], rates[2] if len(rates) == 3 else rates[0])


class Pricing:
    """The table is read by the endpoint's address, as a model's name does not say who hosts it."""

    def __init__(self, model: str, url: str, price: Price | None = None) -> None:
        self._model, self._url, self._price = model, url, price
        address = urlsplit(url)
        # Whatever runs under modal.run is a server of the user's own.
        self._may_be_listed = address.scheme == "https" and not (address.hostname or "").endswith(
            ".modal.run"
        )

    @property
    def is_known(self) -> bool:
        return self._price is not None or self._listed_cost(self._model, 1, 1, 0, 0) is not None

    def cost(self, reply: Reply) -> float | None:
        prompt, output = reply.prompt_tokens, reply.completion_tokens
        if prompt is None or output is None or min(prompt, output) < 0:
            return None
        # Gemini and xAI bill for reasoning, but count it only in the total.
        output = max(output, (reply.total_tokens or 0) - prompt)
        cached = min(max(reply.cached_tokens or 0, 0), prompt)
        written = min(max(reply.cache_write_tokens or 0, 0), prompt - cached)
        if price := self._price:
            return ((prompt - cached) * price.input + cached * price.cached + output * price.output) / 1e6
        # A deployment or a router has a name of its own, and only the reply names the model.
        for model in (str(reply.model), self._model):
            if (cost := self._listed_cost(model, prompt, output, cached, written)) is not None:
                return cost
        return None

    def _listed_cost(self, model: str, prompt: int, output: int, cached: int, written: int) -> float | None:
        if not self._may_be_listed:
            return None
        from genai_prices import Usage, calc_price

        usage = Usage(
            input_tokens=prompt, output_tokens=output, cache_read_tokens=cached, cache_write_tokens=written
        )
        try:
            cost = float(calc_price(usage, model, provider_api_url=self._url).total_price)
        except LookupError:
            return None
        # The table also lists models for which it has no rates.
        return cost if cost or not prompt or model.endswith(":free") else None
