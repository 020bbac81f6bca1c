"""A node's ports, and how it answers on them."""

from argparse import ArgumentParser

from kvplane.app.settings.common import DEFAULT, add_host, add_port, json_object, whole_number


def add_api(parser: ArgumentParser) -> None:
    add_host(parser)
    add_port(parser, "--port", 8000, "HTTP port")
    add_port(parser, "--grpc-port", 50051, "gRPC port")
    add = parser.add_argument_group("API").add_argument
    add(
        "--served-model-name",
        metavar="NAME",
        nargs="+",
        help="the names that clients may use; responses have the first (default: MODEL)",
    )
    add(
        "--generation-config",
        metavar="FOLDER",
        default="auto",
        help="where generation_config.json gives the sampling defaults: auto for the model's "
        "folder, or vllm for none" + DEFAULT,
    )
    add(
        "--override-generation-config",
        metavar="JSON",
        type=json_object,
        help='defaults that go over those, such as {"temperature": 0.5}',
    )
    add(
        "--max-logprobs",
        metavar="N",
        type=whole_number(0),
        default=20,
        help="the most alternatives that a request may ask for with each token" + DEFAULT,
    )
    add("--chat-template", metavar="FILE", help="Jinja, in a file or inline (default: the model's)")
    add(
        "--chat-template-content-format",
        choices=["auto", "string"],
        help="both join a message's parts into one string",
    )
    add(
        "--default-chat-template-kwargs",
        metavar="JSON",
        type=json_object,
        help='variables for the template, such as {"enable_thinking": false}',
    )
    add(
        "--tool-call-parser",
        choices=["hermes", "llama3_json", "mistral"],
        help="the form of the model's tool calls (default: the chat template's)",
    )
    add("--enable-auto-tool-choice", action="store_true", help="always on")
