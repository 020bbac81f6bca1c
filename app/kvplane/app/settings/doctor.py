"""What `kvplane doctor` examines."""

from argparse import ArgumentParser


def add_doctor(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
