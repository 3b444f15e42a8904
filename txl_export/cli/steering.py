"""The flags of `generate` that choose its tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from txl_export.cli import options

if TYPE_CHECKING:
    from txl_export.streams import Controls

sampling_options = options.combined(
    click.option("--temperature", type=float, default=1.0, show_default=True, help="0 is greedy."),
    click.option("--top-k", type=int, default=0, help="Sample among this many likeliest tokens."),
    click.option(
        "--top-p",
        type=float,
        default=1.0,
        help="Sample among the likeliest tokens that make up this share.",
    ),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
)
control_options = options.combined(
    click.option(
        "--repetition-penalty",
        default=1.0,
        help="Multiplies the log-probability of each of the last 256 tokens; 1 is off.",
    ),
    click.option(
        "--presence-penalty",
        default=0.0,
        help="Taken off the log-probability of each token generated so far.",
    ),
    click.option(
        "--frequency-penalty", default=0.0, help="The same, for each time that it was generated."
    ),
    click.option(
        "--ban",
        multiple=True,
        metavar="TOKEN",
        help="Never generate this token, such as '<unk>'; repeatable.",
    ),
    click.option(
        "--bias",
        multiple=True,
        metavar="TOKEN=X",
        help="Add X to this token's log-probability; repeatable.",
    ),
    click.option(
        "--stop-token", multiple=True, metavar="TOKEN", help="End at this token; repeatable."
    ),
    click.option(
        "--logprobs",
        type=options.Bounded(0, 1000),
        help="With --json: each token's log-probability, and this many alternatives.",
    ),
)


def take_controls(flags: dict[str, Any], as_ids: bool) -> Controls:
    """Removes its own flags. Where the output is ids, so are the tokens that they name."""
    from txl_export.streams import Controls

    def token(name: Any) -> Any:
        return click.INT.convert(name, None, None) if as_ids else name

    bias = {}
    for setting in flags.pop("bias"):
        name, _, value = setting.rpartition("=")
        if not name:
            raise click.UsageError(f"--bias {setting!r} is not TOKEN=X.")
        bias[token(name)] = click.FLOAT.convert(value, None, None)
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    return Controls(
        **{name: flags.pop(name) for name in penalties},
        bias=bias,
        banned=list(map(token, flags.pop("ban"))),
        stop_tokens=list(map(token, flags.pop("stop_token"))),
        log_probs=flags.pop("logprobs"),
    )
