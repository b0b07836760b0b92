"""A stream's results beside its tokens. Each row is kept once, however many workers send it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.protocol.options import Options, Result


@dataclass(slots=True, eq=False)
class Results:
    """Rows as the wire has them: read them with `read_logprobs` or `read_floats`."""

    options: Options
    logprobs: list[bytes] = field(default_factory=list)  # [i] is of output token i
    prompt_logprobs: list[bytes] = field(default_factory=list)  # [0] is of `prompt_logprobs_from`
    hidden: list[bytes] = field(default_factory=list)  # [0] is of `hidden_from`
    pooled: list[bytes] = field(default_factory=list)

    def add(self, result: Result) -> None:
        rows: list[bytes] = getattr(self, result.kind)
        firsts = {"prompt_logprobs": self.options.prompt_logprobs_from, "hidden": self.options.hidden_from}
        repeated = (firsts.get(result.kind) or 0) + len(rows) - result.first
        if repeated >= 0:
            rows += result.rows[repeated:]

    def missing(self) -> Options:
        """The options for a worker that takes the stream from where it is now."""
        options = self.options
        return replace(
            options,
            prompt_logprobs_from=options.prompt_logprobs_from + len(self.prompt_logprobs),
            hidden_from=None if options.hidden_from is None else options.hidden_from + len(self.hidden),
        )

    def after_prompt(self, prompt_len: int) -> Options:
        """The options for a worker that leaves the prompt's rows to another."""
        options = self.missing()
        hidden_from = None if options.hidden_from is None else max(options.hidden_from, prompt_len)
        return replace(options, prompt_logprobs=None, hidden_from=hidden_from)

    def lacks_prompt_rows(self, prompt_len: int) -> bool:
        """Whether a worker has yet to compute some of the prompt for the sake of its results."""
        options = self.missing()
        return (
            options.pool
            or (options.prompt_logprobs is not None and options.prompt_logprobs_from < prompt_len)
            or (options.hidden_from is not None and options.hidden_from < prompt_len)
        )
