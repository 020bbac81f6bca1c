"""How `generate` draws its tokens."""

from argparse import ArgumentParser

from kvplane.app.settings.common import DEFAULT, add_json, whole_number


def add_sampling(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--chat", action="store_true", help="send each prompt as a user's message")
    add("--max-tokens", metavar="N", type=whole_number(1), default=64, help="of output" + DEFAULT)
    add("--temperature", metavar="T", type=float, default=0.0, help="(default: 0, greedy)")
    add("--top-k", metavar="K", type=int, help="draw from the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="draw from the likeliest that add up to P")
    add("--seed", metavar="N", type=int, help="makes the draws repeatable")
    add("--stop", metavar="TEXT", action="append", default=[], help="end here; may be repeated")
    add_json(parser, "print one JSON object for each prompt")
